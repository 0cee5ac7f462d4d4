"""Steps of Muon, which makes each matrix's momentum nearly orthogonal."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from gradlint.probes import Input, Probe, Unsupported, Workload, size

if TYPE_CHECKING:
    from torch import Tensor


def muon(grad: Tensor, later_grads: Tensor, param: Tensor, **options: Any) -> dict[str, Tensor]:
    import torch

    start = param.to(torch.float32, copy=True)
    stepper = torch.optim.Muon([param], **options)
    for gradient in (grad, *later_grads):
        param.grad = gradient
        stepper.step()
    return {"update": param.float() - start, "momentum_buffer": stepper.state[param]["momentum_buffer"]}


def newton_schulz(matrix: Tensor, steps: int) -> Tensor:
    """Applies the quintic that torch documents to each singular value, after scaling the matrix to a norm of 1."""
    # Muon iterates in bfloat16 by design. The oracle takes a cast of a tensor that requires a gradient for a declared
    # precision: the exact run stays in float64, and the budget is that of bfloat16.
    x = matrix.detach().requires_grad_().bfloat16().detach().double()
    is_tall = x.shape[0] > x.shape[1]
    x = x.mT if is_tall else x
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if is_tall else x


def muon_rule(grad: Tensor, later_grads: Tensor, param: Tensor, **options: Any) -> dict[str, Tensor]:
    lr, momentum, (rows, columns) = options["lr"], options["momentum"], param.shape
    gain = max(1, rows / columns) ** 0.5 if options["adjust_lr_fn"] == "original" else 0.2 * max(rows, columns) ** 0.5
    moved, average = param, param.new_zeros(param.shape)
    for gradient in (grad, *later_grads):
        average = average.lerp(gradient, 1 - momentum)
        direction = gradient.lerp(average, momentum) if options["nesterov"] else average
        moved = moved * (1 - lr * options["weight_decay"])
        moved = moved.sub(newton_schulz(direction, options["ns_steps"]), alpha=lr * gain)
    return {"update": moved - param, "momentum_buffer": average}


@contextmanager
def muon_present(device: object) -> Iterator[None]:
    import torch

    if not hasattr(torch.optim, "Muon"):
        raise Unsupported("this torch has no Muon")
    yield


class Muon(Probe):
    """Steps of Muon, on wide and tall matrices.

    Its Newton-Schulz iteration is a chain of bfloat16 products in any dtype, so it is held to bfloat16's budget.
    """

    name = "muon"
    variants = (
        {"rows": 40, "columns": 12},
        {"nesterov": False},
        {"adjust_lr_fn": "match_rms_adamw", "weight_decay": 0.125},
    )

    rows: int = size(12, "Rows of the parameter.", most=8192)
    columns: int = size(40, "Columns of the parameter.", most=8192)
    steps: int = Field(2, ge=1, le=16, description="Steps to take.")
    # An update far smaller than the parameter would be lost in rounding it, in any kernel.
    lr: float = Field(2.0, gt=0, description="Learning rate.")
    weight_decay: float = Field(0.0, ge=0, description="Weight decay, applied to the parameter itself.")
    momentum: float = Field(0.75, ge=0, lt=1, description="Momentum.")
    nesterov: bool = Field(True, description="Use Nesterov momentum.")
    ns_steps: int = Field(5, ge=1, le=16, description="Newton-Schulz iterations in each step.")
    adjust_lr_fn: Literal["original", "match_rms_adamw"] = Field(
        "original", description="How the learning rate follows the parameter's shape."
    )

    def workload(self) -> Workload:
        shape = self.rows, self.columns
        inputs = {
            "grad": Input(shape, grad=False),
            "later_grads": Input((self.steps - 1, *shape), grad=False),
            "param": Input(shape, grad=False),
        }
        options = self.model_dump(exclude={"rows", "columns", "steps"})
        return Workload(muon, inputs, options, reference=muon_rule, step=True, prepare=muon_present)
