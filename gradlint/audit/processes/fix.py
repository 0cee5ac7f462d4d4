"""Applies `--fix` to a process, for the rest of its life."""

from __future__ import annotations

import atexit
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from gradlint.audit.processes.bootstrap import once_imported, warn

_patches = ExitStack()


def _apply_cures(saved_runs: Path, of_torchvision: bool) -> None:
    """Applies the cures of stock torch's known findings, and those that runs in this folder have found."""
    import torch

    from gradlint.errors import InputError
    from gradlint.fixes.patch import patch
    from gradlint.report import cures
    from gradlint.report.stock.extents import stock_cures

    for name in dict.fromkeys([*stock_cures(torch.__version__), *cures.saved(saved_runs, torch.__version__)]):
        if "/" in name and name.startswith("torchvision.") == of_torchvision:
            try:
                _patches.enter_context(patch(name))
            except InputError as error:
                warn(f"--fix leaves out a cure: {error}")


def _patch_torch(saved_runs: Path) -> None:
    from gradlint.fixes.overrides import OVERRIDES
    from gradlint.fixes.patch import patch

    _patches.enter_context(patch(*(name for name in OVERRIDES if name != "roi_align")))
    _apply_cures(saved_runs, of_torchvision=False)


def _patch_torchvision(saved_runs: Path) -> None:
    from gradlint.fixes.patch import patch

    _patches.enter_context(patch("roi_align"))
    _apply_cures(saved_runs, of_torchvision=True)


def _patch_compiler() -> None:
    from gradlint.fixes.compiled import fixing_graphs

    def report_unfixed(what: str) -> None:
        warn(f"--fix does not reach {what}")

    try:
        _patches.enter_context(fixing_graphs(report_unfixed))
    except (AttributeError, ImportError) as error:  # Every optimizer imports the compiler, though few programs use it.
        report_unfixed(f"compiled code in this version of torch ({error})")


def apply_fixes(saved_runs: Path) -> None:
    """Patches each library as the program imports it. A failure is raised there, so that it cannot go unnoticed."""
    atexit.register(_patches.close)
    once_imported("torch", partial(_patch_torch, saved_runs))
    once_imported("torchvision", partial(_patch_torchvision, saved_runs))
    once_imported("torch._dynamo", _patch_compiler)
