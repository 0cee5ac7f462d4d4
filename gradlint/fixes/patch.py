"""Applies cures to the whole process, for the length of a block."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from gradlint.errors import InputError, unknown
from gradlint.fixes.install import OPTIMIZERS, install_cures, install_fixed_kernel, overloads_of
from gradlint.fixes.overrides import OVERRIDES
from gradlint.report import cures, store
from gradlint.report.cures import Cure, Remedy
from gradlint.results import ReportRecord, Result
from gradlint.torch_private import autograd_key

Wanted = str | os.PathLike[str] | ReportRecord | Result

_lock = threading.Lock()
# How many open blocks want each fixed kernel and each cure.
_entries: Counter[str | Cure] = Counter()
_installed: dict[tuple[str, str], ExitStack] = {}


@contextmanager
def patch(*wanted: Wanted) -> Iterator[None]:
    """Applies cures inside the block, however a model calls the ops. With no argument, applies every fixed kernel.

    An argument is a report, the path of a saved one, a result, or the name of a cure. The fixed kernels are named
    roi_align, embedding, embedding_bag, layer_norm, sync_batch_norm and grad_scaler. Keep the backward pass inside the
    block too. Blocks may nest and overlap; an op is torch's own again when the last one ends.
    """
    has_torchvision = find_spec("torchvision") is not None
    every_kernel = [name for name in OVERRIDES if name != "roi_align" or has_torchvision]
    names = [name for each in wanted for name in _names(each)] if wanted else every_kernel
    if "roi_align" in names and not has_torchvision:
        raise InputError("patch('roi_align') replaces torchvision's op, but torchvision is not installed")
    entries = list(dict.fromkeys(entry for name in names for entry in _entries_of(name)))
    try:
        _count(entries, 1)
        with _tagging_compiled_code([name for name in names if "/" in name]):
            yield
    finally:
        _count(entries, -1)


@contextmanager
def _tagging_compiled_code(names: Sequence[str]) -> Iterator[None]:
    """Adds the cures to the key of torch's compile cache, which would serve code that was traced without them."""
    config: Any = getattr(torch.compiler, "config", None)
    if not hasattr(config, "cache_key_tag"):
        yield
        return
    tag = "".join(f"[{name}]" for name in names)
    config.cache_key_tag += tag
    try:
        yield
    finally:
        # Blocks may overlap, so the tag of a later one has to stay.
        config.cache_key_tag = config.cache_key_tag.replace(tag, "", 1)


def _names(wanted: Wanted) -> list[str]:
    if isinstance(wanted, os.PathLike) or (isinstance(wanted, str) and wanted.lower().endswith(".json")):
        wanted = store.load(Path(wanted))
    if isinstance(wanted, str):
        return [wanted]
    if isinstance(wanted, ReportRecord | Result):
        return cures.named_by([wanted] if isinstance(wanted, Result) else wanted.results)
    raise InputError(f"patch() takes reports, their paths, results and names of cures, not {wanted!r}")


def _entries_of(name: str) -> Sequence[str | Cure]:
    """Returns the fixed kernel or the cures that a name stands for. Raises InputError if they cannot be applied."""
    if "/" not in name:
        if name not in OVERRIDES:
            raise InputError(unknown("op", name, OVERRIDES))
        return [name]
    found = cures.parse(name)
    for cure in found:
        if cure.remedy is not Remedy.UNFUSED:
            overloads_of(cure.op)
        elif cure.op not in OPTIMIZERS:
            raise InputError(f"{name}: {unknown('fused optimizer', cure.op, OPTIMIZERS)}")
        if not isinstance(getattr(torch, cure.dtype, None), torch.dtype):
            raise InputError(f"{name}: unknown dtype {cure.dtype!r}")
        try:
            autograd_key(cure.device)
        except RuntimeError:
            raise InputError(f"{name}: this torch has no device {cure.device!r}") from None
    return found


def _place(entry: str | Cure) -> tuple[str, str]:
    """Entries with the same place are installed together. The optimizers share one, as they share step functions."""
    if isinstance(entry, str):
        return "kernel", entry
    return "op", "" if entry.remedy is Remedy.UNFUSED else entry.op


def _count(entries: Sequence[str | Cure], change: int) -> None:
    """Counts a block in or out, and installs afresh each place whose entries have changed."""
    with _lock:
        before = set(+_entries)
        _entries.update(dict.fromkeys(entries, change))
        active = list(+_entries)
        for place in {_place(entry) for entry in before ^ set(active)}:
            if place in _installed:
                _installed.pop(place).close()
            kind, name = place
            if own := [entry for entry in active if _place(entry) == place]:
                remedies = [entry for entry in own if isinstance(entry, Cure)]
                _installed[place] = install_fixed_kernel(name) if kind == "kernel" else install_cures(name, remedies)
