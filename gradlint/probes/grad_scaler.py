"""GradScaler, with the optimizers that it steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import frexp
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, field_validator

from gradlint.dtypes import LARGEST
from gradlint.op_rules.optimizers import adam_step, sgd_step
from gradlint.probes import Input, Probe, Workload, draws, size, unscale

if TYPE_CHECKING:
    from torch import Tensor, device

STEPS = 7
GROWTH_INTERVAL = 2
# Dampening makes a momentum buffer that was never set differ from one that holds zeros.
SGD: dict[str, Any] = {"lr": 0.5, "momentum": 0.875, "dampening": 0.5, "nesterov": False}
ADAM: dict[str, Any] = {"lr": 0.5, "betas": (0.75, 0.875), "eps": 2.0**-10, "amsgrad": False}
STATE = {"sgd": ("momentum_buffer",), "adam": ("exp_avg", "exp_avg_sq", "step")}
STEPPED = ("plain", "foreach", "fused")


def planted(gradients: Tensor, skip_first: bool) -> Tensor:
    """Returns a copy of [steps, elements] gradients, with Inf or NaN in the steps that must be skipped."""
    import torch

    gradients = gradients.clone()
    gradients[1, -1], gradients[5, 0] = torch.inf, torch.nan
    if skip_first:
        gradients[0, 0] = -torch.inf
    return gradients


def train(vector: Tensor, matrix: Tensor, gradients: Tensor, **settings: Any) -> dict[str, Tensor]:
    """Trains float32 parameters, whose loss is computed in the dtype of `gradients`."""
    import torch

    parameters = [vector.clone().requires_grad_(), matrix.mT.clone().requires_grad_()]
    path = {"plain": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}[settings["path"]]
    adam = settings["optimizer"] == "adam"
    build: Any = torch.optim.Adam if adam else torch.optim.SGD
    optimizer = build(parameters, **(ADAM if adam else SGD), **path)
    scaler = torch.amp.GradScaler(vector.device.type, settings["scale"], settings["growth"], 0.5, GROWTH_INTERVAL)
    scales = []
    for gradient in planted(gradients, settings["skip_first"]):
        optimizer.zero_grad()
        flat = torch.cat([parameter.flatten() for parameter in parameters])
        scaler.scale((flat.to(gradient.dtype) * gradient).sum()).backward()
        if settings["unscale_first"]:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())

    def state(name: str) -> Tensor:
        held = [(optimizer.state[parameter].get(name), torch.zeros_like(parameter)) for parameter in parameters]
        return torch.cat([(zeros if value is None else zeros + value.to(zeros)).flatten() for value, zeros in held])

    return {
        "parameters": torch.cat([parameter.detach().flatten() for parameter in parameters]),
        **{name: state(name) for name in STATE[settings["optimizer"]]},
        "scale": vector.new_tensor(scales),
    }


def update_formula(
    scale: Tensor, tracker: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> None:
    tracker.add_(1)
    if found_inf:
        scale.mul_(backoff)
    elif tracker == interval and scale.item() * growth < 2.0**128:
        scale.mul_(growth)
    if found_inf or tracker == interval:
        tracker.zero_()


def by_hand(
    vector: Tensor,
    matrix: Tensor,
    gradients: Tensor,
    unscale_: Callable[..., Any] = unscale.unscale_formula,
    update_scale_: Callable[..., Any] = update_formula,
    skips: Callable[[Tensor], bool] = bool,
    **settings: Any,
) -> dict[str, Tensor]:
    """Takes the same steps as `train`, with formulas in place of the scaler and the optimizer."""
    import torch

    parameters = torch.cat([vector, matrix.mT.flatten()])
    formula, options = (adam_step, ADAM) if settings["optimizer"] == "adam" else (sgd_step, SGD)
    options = options | {"weight_decay": 0.0, "maximize": False}
    state, taken, scales = {"param": parameters}, 0, []
    scale = torch.full((), settings["scale"], device=vector.device)
    tracker = torch.zeros((), dtype=torch.int32, device=vector.device)
    for gradient in planted(gradients, settings["skip_first"]):
        scaled, found_inf = gradient.to(parameters.dtype) * scale, torch.zeros_like(scale)
        # The scale and the scaled gradient both pass through the dtype of the loss, and may overflow it.
        scaled = scaled.masked_fill((scaled.abs() > settings["largest"]) | (scale > settings["largest"]), torch.inf)
        unscale_([scaled], found_inf, scale.reciprocal())
        if not skips(found_inf):
            state = formula(options, {"step": taken}, state | {"grad": scaled})
            taken += 1
        update_scale_(scale, tracker, found_inf, settings["growth"], 0.5, GROWTH_INTERVAL)
        scales.append(scale.item())
    state["step"] = torch.full_like(parameters, taken)
    kept = {name: state.get(name, torch.zeros_like(parameters)) for name in STATE[settings["optimizer"]]}
    return {"parameters": state["param"], **kept, "scale": vector.new_tensor(scales)}


def fixed(**arguments: Any) -> dict[str, Tensor]:
    from gradlint import ops

    # Growth stops at the range of float32, which the kernel cannot know when the reference hands it float64.
    update_scale_ = update_formula if arguments["vector"].element_size() == 8 else ops.update_scale_
    return by_hand(unscale_=ops.non_finite_check_and_unscale_, update_scale_=update_scale_, **arguments)


@contextmanager
def scaler_works(where: device | str) -> Iterator[None]:
    """A scaler that raises or disables itself is a finding, even where its error would otherwise mean a skip."""
    import torch

    kind = torch.device(where).type
    parameter = torch.zeros(1, device=where, requires_grad=True)
    try:
        scaler = torch.amp.GradScaler(kind)
        scaler.scale(parameter.sum()).backward()
        scaler.step(torch.optim.SGD([parameter]))
        scaler.update()
    except Exception as error:
        raise ScalerBroken(f"GradScaler({kind!r}) cannot take a step: {type(error).__name__}: {error}") from error
    if not scaler.is_enabled():
        raise ScalerBroken(f"GradScaler({kind!r}) disabled itself, so it neither scales the loss nor skips a step")
    yield


class ScalerBroken(Exception):
    """GradScaler cannot be used on this device."""


class GradScaler(Probe):
    """GradScaler: its unscale kernel, and real steps of plain, foreach and fused optimizers.

    One Inf or NaN anywhere must skip the step, leave the parameters and the optimizer's state alone, and halve the
    scale. Clean steps must be unscaled exactly, and grow the scale unless that would make it infinite.
    """

    name = "grad_scaler"
    cure = "grad_scaler"
    targets = (*STEPPED, "unscale")
    variants = (
        {"skip_first": True, "target": STEPPED, "dtype": "float32"},
        {"optimizer": "adam", "skip_first": True, "target": STEPPED, "dtype": "float32"},
        {"optimizer": "adam", "unscale_first": True, "target": STEPPED, "dtype": "float32"},
        {"unscale_first": True, "target": "fused", "dtype": "float32"},
        {"scale": 2.0**15, "target": "plain", "dtype": "float16"},
        {"huge_growth": True, "target": "plain", "dtype": "float32"},
    )

    elements: int = size(67, "Elements in the largest gradient.")
    optimizer: Literal["sgd", "adam"] = Field("sgd", description="SGD with momentum, or Adam.")
    scale: float = Field(1024.0, ge=8, le=2.0**100, description="The first loss scale, a power of two.")
    huge_growth: bool = Field(False, description="Use a growth factor that would make the scale infinite.")
    skip_first: bool = Field(False, description="Make the very first step one that must be skipped.")
    unscale_first: bool = Field(False, description="Call unscale_() before step(), as gradient clipping does.")

    @field_validator("scale")
    @classmethod
    def _scales_exactly(cls, value: float) -> float:
        if frexp(value)[0] != 0.5:
            raise ValueError("expected a power of two")
        return value

    def workload(self) -> Workload:
        declare = partial(Workload, step=True, prepare=scaler_works)
        if self.target == "unscale":
            # Scaled gradients, as far as the dtype holds them.
            scaled = partial(
                Input, draw=partial(draws.normal, std=min(self.scale, LARGEST[self.dtype] / 16)), grad=False
            )
            inputs = {
                "vector": scaled((self.elements,)),
                "matrix": scaled((19, 7)),
                "single": scaled((1,), dtype="float32"),
            }
            return declare(
                unscale.kernel, inputs, {"scale": self.scale}, reference=unscale.formula, fixed=unscale.fixed
            )
        inputs = {
            "vector": Input((self.elements,), dtype="float32", grad=False),
            "matrix": Input((5, 7), dtype="float32", grad=False),
            "gradients": Input((STEPS, self.elements + 35), grad=False),
        }
        options = self.model_dump(exclude={"elements", "huge_growth"})
        options |= {
            "path": self.target,
            "growth": 2.0**127 if self.huge_growth else 2.0,
            "largest": LARGEST[self.dtype],
        }
        return declare(train, inputs, options, reference=by_hand, fixed=fixed)
