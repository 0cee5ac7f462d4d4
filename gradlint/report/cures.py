"""The names of the cures, which a result's `cure` holds and `gradlint.patch()` takes. This module needs no torch.

A name is either that of a fixed kernel, such as `layer_norm`, or `OP/DEVICE/DTYPE/REMEDY`, such as
`conv2d/cpu/float16/upcast`. Several remedies for one call are joined by commas.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from gradlint import files
from gradlint.errors import InputError, unknown
from gradlint.results import Result

_NAME = re.compile(r"(?P<op>\w+(?:\.\w+)?)/(?P<device>\w+)/(?P<dtype>\w+)/(?P<remedies>[\w,:-]+)", re.ASCII)
_MOST_SAVED_BYTES = 1 << 20


class Remedy(str, Enum):
    """A way to make the same call that avoids a fault."""

    UPCAST = "upcast"
    CONTIGUOUS = "contiguous"
    FORMULA = "formula"
    UNCOMPILED = "uncompiled"
    UNFUSED = "unfused"
    EFFICIENT_ATTENTION = "efficient-attention"
    FLASH_ATTENTION = "flash-attention"
    CUDNN_ATTENTION = "cudnn-attention"
    MATH_ATTENTION = "math-attention"

    @property
    def attention_backend(self) -> str | None:
        """The member of torch's `SDPBackend` that this remedy selects, if it selects one."""
        if not self.name.endswith("_ATTENTION"):
            return None
        return "MATH" if self is Remedy.MATH_ATTENTION else self.name


# Each completes the sentence "The cure runs conv2d ...".
_IN_WORDS = {
    Remedy.UPCAST: "in float32",
    Remedy.CONTIGUOUS: "on contiguous tensors",
    Remedy.FORMULA: "in an equivalent form",
    Remedy.UNCOMPILED: "uncompiled",
    Remedy.UNFUSED: "without its fused kernel",
    Remedy.EFFICIENT_ATTENTION: "on the efficient backend",
    Remedy.FLASH_ATTENTION: "on the flash backend",
    Remedy.CUDNN_ATTENTION: "on the cuDNN backend",
    Remedy.MATH_ATTENTION: "on the math backend",
}


@dataclass(frozen=True)
class Cure:
    """One remedy, for the calls of one op on one kind of device whose first floating-point tensor has this dtype."""

    # An aten op such as `conv2d`, another library's such as `torchvision.roi_pool`, or an optimizer such as `SGD`.
    op: str
    device: str
    dtype: str
    remedy: Remedy
    # This narrows it further: to the one tensor that must be contiguous, to attention with a `float-mask`, a
    # `bool-mask` or `no-mask`, or to the steps of an optimizer that are `strided` or made by a `scaler`.
    only: str = ""


def name_of(*cures: Cure) -> str:
    """Returns the name of these cures, which must be for the same calls."""
    remedies = ",".join(cure.remedy.value + (f":{cure.only}" if cure.only else "") for cure in cures)
    return f"{cures[0].op}/{cures[0].device}/{cures[0].dtype}/{remedies}"


def parse(name: str) -> list[Cure]:
    """Returns the cures that a name with slashes stands for. Raises InputError if it is malformed."""
    if not (match := _NAME.fullmatch(name)):
        raise InputError(f"{name!r} is not a cure: expected OP/DEVICE/DTYPE/REMEDY, as in conv2d/cpu/float16/upcast")
    cures, remedies = [], {remedy.value: remedy for remedy in Remedy}
    for part in match["remedies"].split(","):
        remedy, _, only = part.partition(":")
        if remedy not in remedies:
            raise InputError(f"{name}: {unknown('remedy', remedy, remedies)}")
        cures.append(Cure(match["op"], match["device"], match["dtype"], remedies[remedy], only))
    return cures


def in_words(name: str) -> str:
    """Says how a cure runs its op, such as "in float32". A name from a later release is given as it is."""
    if "/" not in name:
        return "on gradlint's fixed kernel"
    try:
        return " and ".join(_IN_WORDS[cure.remedy] for cure in parse(name))
    except InputError:
        return f"as {name}"


def named_by(results: Iterable[Result]) -> list[str]:
    """Returns each cure that was shown to work on one of these results."""
    return list(dict.fromkeys(result.cure for result in results if result.cure and not result.fault))


def _saved_file(folder: Path, torch_version: str) -> Path:
    return folder / f"cures-{torch_version}.txt"


def saved(folder: Path, torch_version: str) -> list[str]:
    """Returns the cures that the runs saved in `folder` have found for this torch."""
    path = _saved_file(folder, torch_version)
    return files.read(path, _MOST_SAVED_BYTES).decode("utf-8-sig", "replace").split() if path.exists() else []


def save(folder: Path, torch_version: str, results: Iterable[Result]) -> None:
    """Adds the remedies among these results' cures to those that `run --fix` applies, one on each line."""
    if found := [name for name in named_by(results) if "/" in name]:
        with suppress(InputError):  # The report holds them too, and it is still to be shown.
            names = sorted({*saved(folder, torch_version), *found})
            files.write(_saved_file(folder, torch_version), "".join(f"{name}\n" for name in names))
