"""Reading and writing by index. Where indices repeat, the backward or the forward is a scattered sum."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, model_validator

from gradlint.probes import Input, Probe, Workload, draws, kinks, size

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from gradlint.call.draws import Shape


def index(input: Tensor, index: Tensor, form: str) -> Tensor:
    if form == "pairs":
        return input[index, (index * 7 + 3) % input.shape[1]]
    if form == "mask":
        return input[index > 0]
    return input[index] if form == "rows" else input[:, index]


def index_select(input: Tensor, index: Tensor, dim: int) -> Tensor:
    return input.index_select(dim, index)


def gather(input: Tensor, index: Tensor, dim: int) -> Tensor:
    return input.gather(dim, index)


def index_add(input: Tensor, index: Tensor, source: Tensor, function: str) -> Tensor:
    if function == "index_put":
        return input.index_put((index,), source, accumulate=True)
    return input.index_add(0, index, source, alpha=0.5)


def scatter(input: Tensor, index: Tensor, src: Tensor, function: str, dim: int, **options: Any) -> Tensor:
    return getattr(input, function)(dim, index, src, **options)


def unrepeated(shape: Shape, generator: Generator, high: int, dim: int) -> Tensor:
    """Draws indices below `high` that differ along `dim`."""
    import torch

    keys = torch.rand((*shape[:dim], high, *shape[dim + 1 :]), generator=generator)
    return keys.argsort(dim).narrow(dim, 0, shape[dim])


class Indexed(Probe):
    indices: int = size(14, "Indices.")
    rows: int = size(6, "Length of the dimension that is indexed.")
    columns: int = size(5, "Length of the other dimension.")

    def along(self, dim: int, length: int) -> tuple[int, int]:
        return (self.columns, length) if dim else (length, self.columns)

    def positions(self, *shape: int, low: int = 0) -> Input:
        return Input(shape, partial(draws.integers, low=low, high=self.rows), "int64")


_MANY_REPEATS = {"indices": 24000, "rows": 3, "columns": 2}


class Index(Indexed):
    """Indexing with a tensor, as in x[ids], with repeated and negative indices."""

    name = "index"
    variants = ({"form": "columns"}, {"form": "pairs"}, {"form": "mask"}, _MANY_REPEATS)

    form: Literal["rows", "columns", "pairs", "mask"] = Field("rows", description="x[i], x[:, i], x[i, j] or x[mask].")

    def workload(self) -> Workload:
        shape = self.along(self.form == "columns", self.rows)
        chosen = self.positions(self.indices, low=-self.rows)
        if self.form == "mask":
            chosen = Input(shape, partial(draws.integers, high=3), "int64")
        inputs = {"input": Input(shape), "index": chosen}
        return Workload(index, inputs, {"form": self.form}, scratch=self.indices * self.columns)


class IndexSelect(Indexed):
    """index_select, with repeated indices."""

    name = "index_select"
    variants = ({"dim": 1}, _MANY_REPEATS)

    dim: int = Field(0, ge=0, le=1, description="The dimension that is indexed.")

    def workload(self) -> Workload:
        inputs = {"input": Input(self.along(self.dim, self.rows)), "index": self.positions(self.indices)}
        return Workload(index_select, inputs, {"dim": self.dim}, scratch=self.indices * self.columns)


class Gather(Indexed):
    """gather, with repeated indices."""

    name = "gather"
    variants = ({"dim": 1}, _MANY_REPEATS)

    dim: int = Field(0, ge=0, le=1, description="The dimension that is indexed.")

    def workload(self) -> Workload:
        chosen = self.positions(*self.along(self.dim, self.indices))
        return Workload(gather, {"input": Input(self.along(self.dim, self.rows)), "index": chosen}, {"dim": self.dim})


class IndexAdd(Indexed):
    """Adding rows at repeated indices, with index_add and with index_put."""

    name = "index_add"
    variants = ({"function": "index_put"},)

    function: Literal["index_add", "index_put"] = Field("index_add", description="The function to call.")

    def workload(self) -> Workload:
        inputs = {
            "source": Input((self.indices, self.columns)),
            "input": Input((self.rows, self.columns)),
            "index": self.positions(self.indices),
        }
        return Workload(index_add, inputs, {"function": self.function})


class Scatter(Indexed):
    """scatter, at indices that do not repeat, and scatter_add, at indices that do."""

    name = "scatter"
    variants = ({"dim": 1}, {"add": True}, {"add": True, "dim": 1})

    dim: int = Field(0, ge=0, le=1, description="The dimension that is indexed.")
    add: bool = Field(False, description="Add rather than overwrite.")

    def workload(self) -> Workload:
        # Which of two writes to one place wins is undefined, so overwriting gets a place for every index.
        rows, shape = self.rows if self.add else self.rows + self.indices, self.along(self.dim, self.indices)
        chosen = (
            self.positions(*shape) if self.add else Input(shape, partial(unrepeated, high=rows, dim=self.dim), "int64")
        )
        inputs = {"src": Input(shape), "input": Input(self.along(self.dim, rows)), "index": chosen}
        return Workload(scatter, inputs, {"function": "scatter_add" if self.add else "scatter", "dim": self.dim})


class ScatterReduce(Indexed):
    """scatter_reduce, with each reduction. The rows of src that a shorter index does not read get no gradient."""

    name = "scatter_reduce"
    variants = (
        *({"reduce": reduce} for reduce in ("mean", "prod", "amax")),
        *({"reduce": reduce, "include_self": False} for reduce in ("sum", "mean", "amin")),
        *({"reduce": reduce, "short_index": True} for reduce in ("prod", "amax")),
    )

    reduce: Literal["sum", "mean", "prod", "amax", "amin"] = Field("sum", description="The reduction.")
    include_self: bool = Field(True, description="The input's own values take part.")
    short_index: bool = Field(False, description="The index has one row, so it reads only the first row of src.")

    @model_validator(mode="after")
    def _is_defined(self) -> ScatterReduce:
        if self.short_index and self.reduce in ("sum", "mean"):
            raise ValueError("torch refuses the backward of sum and mean with an index shorter than src")
        if self.reduce == "prod" and self.indices > 8 * self.rows:
            raise ValueError("a product of so many factors leaves the range of half precision")
        return self

    def workload(self) -> Workload:
        source: Any = draws.normal
        own: Any = draws.normal
        if self.reduce == "prod":
            source = own = partial(draws.uniform, low=0.75, high=1.25)
        elif self.reduce in ("amax", "amin"):
            # Ties within src share the gradient evenly, by torch's definition. None is with the input.
            source, own = kinks.off_integers, partial(kinks.off_integers, shift=0.0)
        inputs = {
            "src": Input((self.indices, self.columns), source),
            "input": Input((self.rows, self.columns), own),
            "index": self.positions(1 if self.short_index else self.indices, self.columns),
        }
        options = {"function": "scatter_reduce", "dim": 0, "reduce": self.reduce, "include_self": self.include_self}
        return Workload(scatter, inputs, options)
