"""Reductions, scans, and the broadcasts whose backward is a reduction."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field

from gradlint.probes import Input, Workload, draws, kinks, size
from gradlint.probes.shapes import Rows

if TYPE_CHECKING:
    from torch import Tensor


def reduce(input: Tensor, function: str, **options: Any) -> Tensor:
    import torch

    result = getattr(torch, function)(input, **options)
    return result[0] if isinstance(result, tuple) else result


def broadcast(input: Tensor, other: Tensor, function: str) -> Tensor:
    import torch

    if function == "where":
        return torch.where(torch.arange(input.shape[1], device=input.device) % 3 == 1, input, other)
    return getattr(torch, function)(input, other)


class Reduction(Rows):
    variants: ClassVar[tuple[dict[str, Any], ...]] = ({"over": "columns"}, {"over": "all"})

    over: Literal["rows", "columns", "all"] = Field("rows", description="Reduce each row, each column, or everything.")

    def reduction(self, function: str, **options: Any) -> Workload:
        dim = {"rows": 1, "columns": 0, "all": None}[self.over]
        return Workload(reduce, {"input": Input(self.shape)}, {"function": function, "dim": dim, **options})

    def workload(self) -> Workload:
        return self.reduction(self.name)


class Sum(Reduction):
    """Sums. The backward gives a tensor with a stride of 0."""

    name = "sum"


class Mean(Reduction):
    """Means. The count can be past the range of float16."""

    name = "mean"


class Variance(Reduction):
    """Variance and standard deviation, as hand-written norms use them."""

    name = "variance"
    variants = (*Reduction.variants, {"correction": 0}, {"root": True})

    rows: int = size(6, "Rows of the input.", least=4)
    columns: int = size(21, "Columns of the input.", least=4)
    correction: int = Field(1, ge=0, le=1, description="Taken from the count before dividing by it.")
    root: bool = Field(False, description="Take the square root.")

    def workload(self) -> Workload:
        return self.reduction("std" if self.root else "var", correction=self.correction)


class Max(Rows):
    """The largest values of each row, by max, amax and topk, on inputs with no ties."""

    name = "max"
    variants = ({"function": "amax"}, {"function": "topk"})

    function: Literal["max", "amax", "topk"] = Field("max", description="The function to call.")

    def workload(self) -> Workload:
        count = min(4, self.columns)
        options = {"function": self.function, "dim": 1} | ({"k": count} if self.function == "topk" else {})
        return Workload(reduce, {"input": Input(self.shape, partial(kinks.peaks, count=count))}, options)


class Cumsum(Rows):
    """Running sums. The backward is another, from the far end."""

    name = "cumsum"
    variants = ({"dim": 0},)

    dim: int = Field(1, ge=0, le=1, description="The dimension to sum along.")

    def workload(self) -> Workload:
        return Workload(reduce, {"input": Input(self.shape)}, {"function": "cumsum", "dim": self.dim})


class Broadcast(Rows):
    """Elementwise arithmetic with a broadcast operand, whose gradient is a sum."""

    name = "broadcast"
    variants = (*({"function": name} for name in ("add", "div", "where")), {"other": "column"}, {"other": "scalar"})

    function: Literal["mul", "add", "div", "where"] = Field("mul", description="The function to call.")
    other: Literal["row", "column", "scalar"] = Field("row", description="The shape of the second operand.")

    def workload(self) -> Workload:
        shape = {"row": (self.columns,), "column": (self.rows, 1), "scalar": ()}[self.other]
        other = Input(shape, partial(draws.uniform, low=0.5, high=2.0))
        return Workload(broadcast, {"input": Input(self.shape), "other": other}, {"function": self.function})
