"""Optimizer steps, judged by the update and by the state that they leave."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field, model_validator

from gradlint.op_rules.optimizers import Formula, adam_step, sgd_step
from gradlint.probes import Input, Workload, draws
from gradlint.probes.shapes import Rows

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from gradlint.call.draws import Shape


def optimize(
    grad: Tensor, later_grads: Tensor, param: Tensor, optimizer: str, path: str, **options: Any
) -> dict[str, Tensor]:
    import torch

    # A second, shorter parameter, since foreach and fused kernels walk a list of tensors.
    params = {"update": param, "bias_update": param[0].clone()}
    starts = {name: tensor.to(torch.float32, copy=True) for name, tensor in params.items()}
    paths = {"fused": True} if path == "fused" else {"foreach": path == "foreach"}
    stepper = getattr(torch.optim, optimizer)(params.values(), **paths, **options)
    for gradient in (grad, *later_grads):
        param.grad, params["bias_update"].grad = gradient, gradient[0].clone()
        stepper.step()
    state = {name: value for name, value in stepper.state[param].items() if name != "step" and value is not None}
    return {name: tensor.float() - starts[name] for name, tensor in params.items()} | state


def follow_formula(
    formula: Formula, gradients: list[Tensor], param: Tensor, options: dict[str, Any]
) -> dict[str, Tensor]:
    """Returns what `optimize` should, by applying the formula of one step to each gradient in turn."""
    state = {"param": param}
    for steps_taken, gradient in enumerate(gradients):
        state = formula(options, {"step": steps_taken}, state | {"grad": gradient})
    update = state.pop("param") - param
    return {"update": update, "bias_update": update[0], **state}


def sgd_rule(grad: Tensor, later_grads: Tensor, param: Tensor, **options: Any) -> dict[str, Tensor]:
    return follow_formula(sgd_step, [grad, *later_grads], param, options)


def adam_rule(grad: Tensor, later_grads: Tensor, param: Tensor, **options: Any) -> dict[str, Tensor]:
    options["decoupled_weight_decay"] = options["optimizer"] == "AdamW"
    return follow_formula(adam_step, [grad, *later_grads], param, options)


def away_from_zero(shape: Shape, generator: Generator) -> Tensor:
    import torch

    values = torch.randn(shape, generator=generator)
    return values + values.sign()


class Optimizer(Rows):
    targets = ("loop", "foreach", "fused")

    steps: int = Field(3, ge=1, le=16, description="Steps to take.")
    # An update far smaller than the parameter would be lost in rounding it, in any kernel.
    lr: float = Field(0.5, gt=0, description="Learning rate.")
    weight_decay: float = Field(0.0, ge=0, description="Weight decay.")
    maximize: bool = Field(False, description="Go up the gradient.")

    def stepping(self, optimizer: str, rule: Any, draw: Any = draws.normal, **options: Any) -> Workload:
        inputs = {
            "grad": Input(self.shape, draw, grad=False),
            "later_grads": Input((self.steps - 1, *self.shape), grad=False),
            "param": Input(self.shape, grad=False),
        }
        options |= self.model_dump(include={"lr", "weight_decay", "maximize"})
        options |= {"optimizer": optimizer, "path": self.target}
        return Workload(optimize, inputs, options, reference=rule, step=True)


class Sgd(Optimizer):
    """Steps of SGD, on its loop, foreach and fused paths.

    Fused kernels treat each tensor as flat memory, in vector blocks and a tail.
    """

    name = "sgd"
    variants = (
        {"momentum": 0.0},
        {"nesterov": True},
        {"dampening": 0.5},
        {"weight_decay": 0.25},
        {"maximize": True, "weight_decay": 0.25},
    )

    momentum: float = Field(0.9, ge=0, description="Momentum.")
    dampening: float = Field(0.0, ge=0, le=1, description="Share of each later gradient that momentum leaves out.")
    nesterov: bool = Field(False, description="Use Nesterov momentum.")

    @model_validator(mode="after")
    def _nesterov_is_allowed(self) -> Sgd:
        if self.nesterov and (self.dampening or not self.momentum):
            raise ValueError("nesterov needs momentum, and no dampening")
        return self

    def workload(self) -> Workload:
        return self.stepping("SGD", sgd_rule, **self.model_dump(include={"momentum", "dampening", "nesterov"}))


class Adam(Optimizer):
    """Steps of Adam, on its loop, foreach and fused paths."""

    name = "adam"
    optimizer: ClassVar[str] = "Adam"
    # With a short memory the second moment falls within three steps, so that its running maximum matters.
    variants = ({"amsgrad": True, "beta2": 0.5}, {"weight_decay": 0.125}, {"maximize": True}, {"eps": 0.5})

    beta2: float = Field(0.999, ge=0, lt=1, description="Decay of the second moment.")
    eps: float = Field(1e-8, gt=0, description="Added to the denominator.")
    amsgrad: bool = Field(False, description="Divide by the largest second moment so far.")

    def workload(self) -> Workload:
        # In float16 the second moment of a small gradient underflows, as does eps, whatever the kernel.
        draw = away_from_zero if self.dtype == "float16" else draws.normal
        options = {"betas": (0.9, self.beta2), "eps": self.eps, "amsgrad": self.amsgrad}
        return self.stepping(self.optimizer, adam_rule, draw, **options)


class AdamW(Adam):
    """Steps of AdamW, on its loop, foreach and fused paths."""

    name = "adamw"
    optimizer = "AdamW"
    variants = ({"amsgrad": True, "beta2": 0.5}, {"weight_decay": 0.0}, {"maximize": True}, {"eps": 0.5})

    weight_decay: float = Field(0.125, ge=0, description="Weight decay, applied to the parameter itself.")
