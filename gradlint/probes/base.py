"""The parameter model that every probe extends."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from gradlint.call.workload import Workload
from gradlint.dtypes import DTYPES


def size(default: int, description: str, *, least: int = 1, most: int | None = None) -> Any:
    """Declares a param that is the length of a dimension. The size axes move it between `least` and `most`."""
    return Field(default, ge=least, le=most, description=description, json_schema_extra={"size": True})


class Probe(BaseModel):
    """A probe's fields are its params, from which its options, config keys and help follow.

    The first line of its docstring says what it runs, and the rest why. The first param is part of every id.
    Params are ints, floats, bools and strings. A validator refuses combinations that make no sense.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    name: ClassVar[str]
    # The implementations to examine; `self.target` is one of them.
    targets: ClassVar[tuple[str, ...]] = ("torch",)
    dtypes: ClassVar[tuple[str, ...]] = DTYPES
    # The settings of its params that run, beside the defaults, when the user gives none.
    variants: ClassVar[tuple[dict[str, Any], ...]] = ()
    # The name for gradlint.patch() that replaces what this probe examines.
    cure: ClassVar[str | None] = None
    # Where the device's flags let this kind of op work in TF32, each float32 case also runs with TF32 off.
    tf32_kind: ClassVar[Literal["matmul", "conv", "rnn"] | None] = None
    # Its kernel exists only in compiled code, so no axis but `compile` adds cases.
    needs_compiler: ClassVar[bool] = False

    target: str = Field("torch", exclude=True)
    dtype: str = Field("float32", exclude=True)

    def workload(self) -> Workload:
        """Declares what to run at these params. This is called while planning too, so it must not import torch."""
        raise NotImplementedError

    @property
    def ranks(self) -> int:
        """How many sibling workers call the workload together, inside one default process group."""
        return 1

    def at_ranks(self, count: int) -> Probe:
        """Returns this probe spread over `count` ranks, to run on a whole fleet. By default it keeps its own count."""
        return self

    @classmethod
    def param_names(cls) -> list[str]:
        return [name for name in cls.model_fields if name not in Probe.model_fields]

    @classmethod
    def size_names(cls) -> list[str]:
        return [name for name, field in cls.model_fields.items() if field.json_schema_extra == {"size": True}]
