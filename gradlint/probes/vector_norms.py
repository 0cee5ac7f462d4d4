"""Vector norms and distances."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from gradlint.probes import Input, Probe, Workload, draws, kinks, size
from gradlint.probes.shapes import Rows

if TYPE_CHECKING:
    from torch import Tensor


def vector_norm(input: Tensor, order: str, dim: int | None) -> Tensor:
    import torch

    return torch.linalg.vector_norm(input, float(order), dim)


def normalize(input: Tensor, dim: int) -> Tensor:
    import torch.nn.functional as F

    return F.normalize(input, dim=dim, eps=1e-4)


def weight_norm(input: Tensor, weight_v: Tensor, weight_g: Tensor, dim: int) -> Tensor:
    import torch
    from torch.nn.utils import parametrizations

    layer = parametrizations.weight_norm(torch.nn.Linear(1, 1, bias=False, device="meta"), dim=dim)
    weights = {"parametrizations.weight.original0": weight_g, "parametrizations.weight.original1": weight_v}
    return torch.func.functional_call(layer, weights, input)


def weight_norm_formula(input: Tensor, weight_v: Tensor, weight_g: Tensor, dim: int) -> Tensor:
    return input @ (weight_v * weight_g / weight_v.square().sum(1 - dim, keepdim=True).sqrt()).T


def cdist(x1: Tensor, x2: Tensor, p: float) -> Tensor:
    import torch

    return torch.cdist(x1, x2, p)


class VectorNorm(Rows):
    """The p-norm of each row, of each column, or of a whole tensor."""

    name = "vector_norm"
    variants = ({"order": "1"}, {"order": "3"}, {"order": "inf"}, {"over": "columns"}, {"over": "all"})

    order: Literal["1", "2", "3", "inf"] = Field("2", description="The order of the norm.")
    over: Literal["rows", "columns", "all"] = Field("rows", description="What each norm is taken of.")

    def workload(self) -> Workload:
        draw: Any = {"1": kinks.off_integers, "inf": kinks.peaks}.get(self.order, draws.normal)
        options = {"order": self.order, "dim": {"rows": 1, "columns": 0, "all": None}[self.over]}
        return Workload(vector_norm, {"input": Input(self.shape, draw)}, options)


class Normalize(Probe):
    """Scaling vectors to unit length, as contrastive losses do."""

    name = "normalize"
    variants = ({"dim": 0},)

    vectors: int = size(6, "Vectors.")
    features: int = size(21, "Features in each vector.", least=4)
    dim: int = Field(1, ge=0, le=1, description="The dimension that holds the features.")

    def workload(self) -> Workload:
        shape = (self.vectors, self.features) if self.dim else (self.features, self.vectors)
        return Workload(normalize, {"input": Input(shape)}, {"dim": self.dim})


class WeightNorm(Probe):
    """A linear layer whose weight is split into a direction and a length."""

    name = "weight_norm"
    variants = ({"dim": 1}, {"in_features": 1025})

    in_features: int = size(12, "Features in.", least=4)
    out_features: int = size(10, "Features out.", least=4)
    dim: int = Field(0, ge=0, le=1, description="The dimension of the weight that keeps its own lengths.")

    def workload(self) -> Workload:
        inputs = {
            "input": Input((6, self.in_features)),
            "weight_v": Input((self.out_features, self.in_features), weight=True),
            "weight_g": Input((1, self.in_features) if self.dim else (self.out_features, 1), weight=True),
        }
        return Workload(weight_norm, inputs, {"dim": self.dim}, reference=weight_norm_formula)


class Cdist(Probe):
    """Distances between two sets of points.

    Each range of p has its own backward formula, and p = 2 becomes a matrix product past 25 points.
    """

    name = "cdist"
    dtypes = ("float32",)
    variants = ({"p": 1.0}, {"p": 1.5}, {"p": 3.0}, {"p": 0.5})

    points: int = size(6, "Points in the first set.")
    others: int = size(10, "Points in the second set.")
    features: int = size(12, "Coordinates of each point.", most=8192)
    p: float = Field(2.0, gt=0, description="The order of the distance.")

    def workload(self) -> Workload:
        # Below p = 2 there is a kink wherever two coordinates are equal, and in few dimensions points nearly meet.
        # There the sets lie on lattices that interleave.
        first, second = (
            partial(kinks.off_integers, shift=shift) if self.p < 2 or self.features < 4 else draws.normal
            for shift in (1 / 16, 0.0)
        )
        inputs = {"x1": Input((self.points, self.features), first), "x2": Input((self.others, self.features), second)}
        return Workload(cdist, inputs, {"p": self.p}, scratch=self.points * self.others)
