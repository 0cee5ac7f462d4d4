"""The precision that a user declares for a kernel which works in fewer digits than its tensors have."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gradlint.errors import InputError, unknown

# The unit roundoff of each format, finest first.
ROUNDOFFS = {
    "tf32": 2.0**-11,
    "float16": 2.0**-11,
    "bfloat16": 2.0**-8,
    "float8_e4m3fn": 2.0**-4,
    "float8_e4m3fnuz": 2.0**-4,
    "float8_e5m2": 2.0**-3,
    "float8_e5m2fnuz": 2.0**-3,
}
_ALIASES = {"tensorfloat32": "tf32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}
_ALIASES |= {"e4m3": "float8_e4m3fn", "float8_e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


def is_8_bit(name: str) -> bool:
    return name.startswith("float8")


def _format(given: Any) -> str:
    name = str(given).strip().lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in ROUNDOFFS:
        raise InputError(unknown("precision", str(given), list(ROUNDOFFS)))
    return name


@dataclass(frozen=True)
class Precision:
    """The formats in which the forward and the backward pass work, as keys of ROUNDOFFS."""

    forward: str
    backward: str

    @staticmethod
    def of(given: Any) -> Precision | None:
        """Takes None, a dtype or its name, "tf32", or a pair of those for the two passes. Raises InputError."""
        if given is None:
            return None
        pair = given if isinstance(given, tuple | list) else (given, given)
        if len(pair) != 2:
            raise InputError(f"precision must be one format, or a pair for the forward and the backward, not {given}")
        return Precision(*map(_format, pair))

    @property
    def coarsest(self) -> str:
        return max(self.forward, self.backward, key=ROUNDOFFS.__getitem__)

    @property
    def unit(self) -> float:
        return ROUNDOFFS[self.coarsest]

    def __str__(self) -> str:
        return self.forward if self.forward == self.backward else f"{self.forward} forward and {self.backward} backward"
