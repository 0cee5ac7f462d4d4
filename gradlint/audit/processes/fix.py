"""Applies `--fix` to a process, for the rest of its life."""

from __future__ import annotations

import atexit
from contextlib import ExitStack

from gradlint.audit.processes.bootstrap import once_imported, warn

_patches = ExitStack()


def _patch_torch() -> None:
    from gradlint.fixes.overrides import OVERRIDES
    from gradlint.fixes.patch import patch

    _patches.enter_context(patch(*(name for name in OVERRIDES if name != "roi_align")))


def _patch_torchvision() -> None:
    from gradlint.fixes.patch import patch

    _patches.enter_context(patch("roi_align"))


def _patch_compiler() -> None:
    from gradlint.fixes.compiled import fixing_graphs

    def report_unfixed(what: str) -> None:
        warn(f"--fix does not reach {what}")

    try:
        _patches.enter_context(fixing_graphs(report_unfixed))
    except (AttributeError, ImportError) as error:  # Every optimizer imports the compiler, though few programs use it.
        report_unfixed(f"compiled code in this version of torch ({error})")


def apply_fixes() -> None:
    """Patches each library as the program imports it. A failure is raised there, so that it cannot go unnoticed."""
    atexit.register(_patches.close)
    once_imported("torch", _patch_torch)
    once_imported("torchvision", _patch_torchvision)
    once_imported("torch._dynamo", _patch_compiler)
