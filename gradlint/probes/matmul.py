"""Matrix products."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from gradlint.probes import Input, Probe, Workload, size

if TYPE_CHECKING:
    from torch import Tensor


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    import torch.nn.functional as F

    return F.linear(input, weight, bias)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    import torch

    return torch.matmul(input, other)


def bmm(input: Tensor, mat2: Tensor, form: str, bias: Tensor | None = None) -> Tensor:
    import torch

    if form == "einsum":
        return torch.einsum("bik,bkj->bij", input, mat2)
    return torch.bmm(input, mat2) if bias is None else torch.baddbmm(bias, input, mat2, beta=0.5, alpha=0.25)


class Linear(Probe):
    """A linear layer.

    The weight and bias gradients sum over every row, and the input gradient over every output feature.
    """

    name = "linear"
    variants = ({"bias": False}, {"batch": 3}, {"out_features": 50257, "in_features": 4, "rows": 2})

    rows: int = size(6, "Rows of the input.")
    in_features: int = size(12, "Features in.")
    out_features: int = size(10, "Features out.")
    batch: int = Field(0, ge=0, description="A leading batch dimension, or 0 for none.")
    bias: bool = Field(True, description="Add a bias.")

    def workload(self) -> Workload:
        rows = (self.batch, self.rows) if self.batch else (self.rows,)
        inputs = {
            "input": Input((*rows, self.in_features)),
            "weight": Input((self.out_features, self.in_features), weight=True),
        }
        if self.bias:
            inputs["bias"] = Input((self.out_features,), weight=True)
        return Workload(linear, inputs, scratch=prod(rows) * self.out_features)


class Product(Probe):
    rows: int = size(6, "Rows of the left factor.")
    inner: int = size(12, "The dimension that is summed over.")
    columns: int = size(10, "Columns of the right factor.")


class Matmul(Product):
    """torch.matmul, on matrices, vectors and batches that broadcast.

    Each form goes to a different kernel, and a factor that is broadcast has its gradient summed over the batch.
    """

    name = "matmul"
    variants = tuple({"form": form} for form in ("matrix-vector", "vector-matrix", "batch-matrix", "broadcast"))

    form: Literal["matrices", "matrix-vector", "vector-matrix", "batch-matrix", "broadcast"] = Field(
        "matrices", description="The ranks of the two factors."
    )

    def workload(self) -> Workload:
        left, right = (self.rows, self.inner), (self.inner, self.columns)
        input, other = {
            "matrices": (left, right),
            "matrix-vector": (left, right[:1]),
            "vector-matrix": (left[1:], right),
            "batch-matrix": ((3, *left), right),
            "broadcast": ((2, 1, *left), (3, *right)),
        }[self.form]
        inputs = {"input": Input(input), "other": Input(other, weight=True)}
        return Workload(matmul, inputs, scratch=self.rows * self.columns)


class Bmm(Product):
    """Batched matrix products: bmm, baddbmm and einsum."""

    name = "bmm"
    variants = ({"form": "baddbmm"}, {"form": "einsum"})

    batch: int = size(3, "Matrices in the batch.")
    form: Literal["bmm", "baddbmm", "einsum"] = Field("bmm", description="The function to call.")

    def workload(self) -> Workload:
        inputs = {
            "input": Input((self.batch, self.rows, self.inner)),
            "mat2": Input((self.batch, self.inner, self.columns)),
        }
        if self.form == "baddbmm":
            inputs["bias"] = Input((self.rows, self.columns))
        return Workload(bmm, inputs, {"form": self.form}, scratch=self.batch * self.rows * self.columns)
