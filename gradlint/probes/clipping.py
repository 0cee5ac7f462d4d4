"""Gradient clipping."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from gradlint.probes import Input, Workload
from gradlint.probes.shapes import Rows

if TYPE_CHECKING:
    from torch import Tensor


def clip(grad: Tensor, bias_grad: Tensor, by: str, limit: float, foreach: bool) -> dict[str, Tensor]:
    import torch

    params = [torch.empty_like(grad), torch.empty_like(bias_grad)]
    params[0].grad, params[1].grad = grad, bias_grad
    if by == "value":
        torch.nn.utils.clip_grad_value_(params, limit, foreach=foreach)
        return {"grad": grad, "bias_grad": bias_grad}
    total = torch.nn.utils.clip_grad_norm_(params, limit, float(by), foreach=foreach)
    return {"grad": grad, "bias_grad": bias_grad, "total_norm": total}


def formula(grad: Tensor, bias_grad: Tensor, by: str, limit: float, foreach: bool) -> dict[str, Tensor]:
    import torch

    if by == "value":
        return {"grad": grad.clamp(-limit, limit), "bias_grad": bias_grad.clamp(-limit, limit)}
    total = torch.linalg.vector_norm(torch.cat([grad.flatten(), bias_grad]), float(by))
    factor = (limit / (total + 1e-6)).clamp(max=1)
    return {"grad": grad * factor, "bias_grad": bias_grad * factor, "total_norm": total}


class ClipGrad(Rows):
    """Clipping gradients by their total norm or by value, on the loop and foreach paths."""

    name = "clip_grad"
    targets = ("loop", "foreach")
    variants = ({"by": "inf"}, {"by": "value"}, {"limit": 1000.0})

    by: Literal["2", "inf", "value"] = Field("2", description="The order of the norm, or value for each element.")
    limit: float = Field(0.75, gt=0, description="The largest norm or value that is left alone.")

    def workload(self) -> Workload:
        return Workload(
            clip,
            {"grad": Input(self.shape, grad=False), "bias_grad": Input((self.rows,), grad=False)},
            {"by": self.by, "limit": self.limit, "foreach": self.target == "foreach"},
            reference=formula,
            step=True,
        )
