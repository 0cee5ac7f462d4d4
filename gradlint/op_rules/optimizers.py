"""What one step of an optimizer should do to a sample of one parameter."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlint.call.replay import Named

# (the group's options, the state's plain numbers, and the parameter, its gradient and its state) -> their new values
Rule = Callable[[dict[str, Any], dict[str, float], Named], Named]

# These treat each element alone, so that a sample of a parameter steps as it does in the whole.
_ELEMENTWISE = ("ASGD", "Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop")


def _sgd(options: dict[str, Any], numbers: dict[str, float], tensors: Named) -> Named:
    param, momentum, state = tensors["param"], options["momentum"], {}
    gradient = (-tensors["grad"] if options["maximize"] else tensors["grad"]).add(param, alpha=options["weight_decay"])
    if momentum:
        earlier = tensors.get("momentum_buffer")
        velocity = gradient if earlier is None else (momentum * earlier).add(gradient, alpha=1 - options["dampening"])
        gradient = gradient.add(velocity, alpha=momentum) if options["nesterov"] else velocity
        state["momentum_buffer"] = velocity
    return {"param": param.sub(gradient, alpha=options["lr"]), **state}


def _adam(options: dict[str, Any], numbers: dict[str, float], tensors: Named, decoupled: bool = False) -> Named:
    param, gradient = tensors["param"], -tensors["grad"] if options["maximize"] else tensors["grad"]
    lr, decay, (beta1, beta2) = options["lr"], options["weight_decay"], options["betas"]
    step, zeros = numbers.get("step", 0) + 1, torch.zeros_like(param)
    if decoupled or options.get("decoupled_weight_decay"):
        param = param * (1 - lr * decay)
    else:
        gradient = gradient.add(param, alpha=decay)
    state = {"exp_avg": tensors.get("exp_avg", zeros).lerp(gradient, 1 - beta1)}
    square = state["exp_avg_sq"] = (beta2 * tensors.get("exp_avg_sq", zeros)).addcmul(
        gradient, gradient, value=1 - beta2
    )
    if options["amsgrad"]:
        square = state["max_exp_avg_sq"] = tensors.get("max_exp_avg_sq", zeros).maximum(square)
    spread = square.sqrt() / (1 - beta2**step) ** 0.5 + options["eps"]
    return {"param": param.addcdiv(state["exp_avg"], spread, value=-lr / (1 - beta1**step)), **state}


def _own_loop(kind: type[Optimizer], options: dict[str, Any], numbers: dict[str, float], tensors: Named) -> Named:
    """The optimizer's own code on its plainest path, without its hooks."""
    state = {name: tensor.clone() for name, tensor in tensors.items()}
    param = state.pop("param")
    param.grad = state.pop("grad")
    state |= {name: torch.tensor(number, dtype=torch.float64) for name, number in numbers.items()}
    twin = kind.__new__(kind)
    plain = options | {"foreach": False, "fused": False, "capturable": False, "differentiable": False}
    vars(twin).update(
        defaults=plain, param_groups=[plain | {"params": [param]}], state=defaultdict(dict, {param: state})
    )
    with torch.no_grad():
        inspect.unwrap(kind.step)(twin)
    return {"param": param} | {name: t for name, t in state.items() if isinstance(t, Tensor) and t.dim()}


def rule_of(optimizer: Optimizer) -> Rule | None:
    step = inspect.unwrap(type(optimizer).step)
    name = step.__qualname__.partition(".")[0]
    if not step.__module__.startswith("torch.optim."):
        return None
    if name in _ELEMENTWISE:
        return partial(_own_loop, getattr(torch.optim, name))
    formulas: dict[str, Rule] = {"SGD": _sgd, "Adam": _adam, "AdamW": partial(_adam, decoupled=True)}
    return formulas.get(name)
