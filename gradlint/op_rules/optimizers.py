"""What one step of an optimizer should do to one parameter.

Probes import this module without torch, and reproducers print `sgd_step` and `adam_step`, so those two stand alone.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from gradlint.call.replay import Named

if TYPE_CHECKING:
    from torch.optim import Optimizer

# A formula takes the options of a parameter group, the plain numbers in the state, and the tensors: "param", "grad"
# and those in the state. It returns the new "param" and the new tensors of the state.
Formula = Callable[[dict[str, Any], dict[str, float], Named], Named]


class StepReference(NamedTuple):
    formula: Formula
    # This is False where the formula is the optimizer's own code, which would repeat a mistake in that code.
    independent: bool


def sgd_step(options: dict[str, Any], numbers: dict[str, float], tensors: Named) -> Named:
    param, momentum, state = tensors["param"], options["momentum"], {}
    gradient = (-tensors["grad"] if options["maximize"] else tensors["grad"]).add(param, alpha=options["weight_decay"])
    if momentum:
        earlier = tensors.get("momentum_buffer")
        velocity = gradient if earlier is None else (momentum * earlier).add(gradient, alpha=1 - options["dampening"])
        gradient = gradient.add(velocity, alpha=momentum) if options["nesterov"] else velocity
        state["momentum_buffer"] = velocity
    return {"param": param.sub(gradient, alpha=options["lr"]), **state}


def adam_step(options: dict[str, Any], numbers: dict[str, float], tensors: Named) -> Named:
    param, gradient = tensors["param"], -tensors["grad"] if options["maximize"] else tensors["grad"]
    lr, decay, (beta1, beta2) = options["lr"], options["weight_decay"], options["betas"]
    step, zeros = numbers.get("step", 0) + 1, param.new_zeros(param.shape)
    if options.get("decoupled_weight_decay"):
        param = param * (1 - lr * decay)
    else:
        gradient = gradient.add(param, alpha=decay)
    mean = tensors.get("exp_avg", zeros).lerp(gradient, 1 - beta1)
    square = (beta2 * tensors.get("exp_avg_sq", zeros)).addcmul(gradient, gradient, value=1 - beta2)
    state = {"exp_avg": mean, "exp_avg_sq": square}
    if options["amsgrad"]:
        square = state["max_exp_avg_sq"] = tensors.get("max_exp_avg_sq", zeros).maximum(square)
    denominator = square.sqrt() / (1 - beta2**step) ** 0.5 + options["eps"]
    return {"param": param.addcdiv(mean, denominator, value=-lr / (1 - beta1**step)), **state}


def _adamw_step(options: dict[str, Any], numbers: dict[str, float], tensors: Named) -> Named:
    return adam_step(options | {"decoupled_weight_decay": True}, numbers, tensors)


def _own_step(name: str, options: dict[str, Any], numbers: dict[str, float], tensors: Named) -> Named:
    """Runs the code of `torch.optim.NAME` on its single-tensor path, without its hooks."""
    import torch

    state = {key: tensor.clone() for key, tensor in tensors.items()}
    param = state.pop("param")
    param.grad = state.pop("grad")
    state |= {key: torch.tensor(number, dtype=torch.float64) for key, number in numbers.items()}
    kind = getattr(torch.optim, name)
    optimizer = kind.__new__(kind)
    plain = options | {"foreach": False, "fused": False, "capturable": False, "differentiable": False}
    vars(optimizer).update(
        defaults=plain, param_groups=[plain | {"params": [param]}], state=defaultdict(dict, {param: state})
    )
    with torch.no_grad():
        inspect.unwrap(kind.step)(optimizer)
    return {"param": param} | {key: t for key, t in state.items() if isinstance(t, torch.Tensor) and t.dim()}


# Each of these treats every element alone, so a sample of a parameter steps as it does within the whole.
_REFERENCES = {
    "SGD": StepReference(sgd_step, independent=True),
    "Adam": StepReference(adam_step, independent=True),
    "AdamW": StepReference(_adamw_step, independent=True),
} | {
    name: StepReference(partial(_own_step, name), independent=False)
    for name in ("ASGD", "Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop")
}


def step_reference(optimizer: Optimizer) -> StepReference | None:
    """Returns the reference for the `step` method that this optimizer has, or None if there is none."""
    step = inspect.unwrap(type(optimizer).step)
    if not step.__module__.startswith("torch.optim."):
        return None
    return _REFERENCES.get(step.__qualname__.partition(".")[0])
