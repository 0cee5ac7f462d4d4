"""What one step of an optimizer should do to one parameter.

Probes import this module without torch, and reproducers print `sgd_step` and `adam_step`, so those two stand alone.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradlint.call.replay import Named

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

# A formula takes the options of a parameter group, the plain numbers in the state, and the tensors: "param", "grad"
# and those in the state. It returns the new "param" and the new tensors of the state.
Formula = Callable[[dict[str, Any], dict[str, float], Named], Named]
# These entries of a state are plain numbers, though they are kept as tensors.
SCALAR_STATE = ("step", "mu_product")
# These entries of a parameter group do not change what its step should compute.
IMPLEMENTATION_OPTIONS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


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


def _decayed(options: dict[str, Any], tensors: Named) -> tuple[Tensor, Tensor]:
    """Returns the parameter and the gradient to descend along, with the weight decay in one of the two."""
    param, gradient = tensors["param"], -tensors["grad"] if options.get("maximize") else tensors["grad"]
    if options.get("decoupled_weight_decay"):
        return param * (1 - options["lr"] * options["weight_decay"]), gradient
    return param, gradient.add(param, alpha=options["weight_decay"])


def _earlier(tensors: Named, name: str) -> Tensor:
    """Returns a tensor of the state, which is zero before the first step."""
    return tensors.get(name, tensors["param"].new_zeros(tensors["param"].shape))


def _mean_square(earlier: Tensor, new: Tensor, memory: float) -> Tensor:
    return (memory * earlier).addcmul(new, new, value=1 - memory)


def _moments(options: dict[str, Any], tensors: Named, gradient: Tensor) -> tuple[Tensor, Tensor]:
    beta1, beta2 = options["betas"]
    mean = _earlier(tensors, "exp_avg").lerp(gradient, 1 - beta1)
    return mean, _mean_square(_earlier(tensors, "exp_avg_sq"), gradient, beta2)


def _rmsprop_step(options: dict[str, Any], numbers: dict[str, float], tensors: Named) -> Named:
    param, gradient = _decayed(options, tensors)
    variance = _mean_square(_earlier(tensors, "square_avg"), gradient, options["alpha"])
    state = {"square_avg": variance}
    if options["centered"]:
        mean = state["grad_avg"] = _earlier(tensors, "grad_avg").lerp(gradient, 1 - options["alpha"])
        variance = variance.addcmul(mean, mean, value=-1)
    direction = gradient / (variance.sqrt() + options["eps"])
    if options["momentum"] > 0:
        direction = state["momentum_buffer"] = options["momentum"] * _earlier(tensors, "momentum_buffer") + direction
    return {"param": param.sub(direction, alpha=options["lr"]), **state}


def _adagrad_step(options: dict[str, Any], numbers: dict[str, float], tensors: Named) -> Named:
    param, gradient = _decayed(options, tensors)
    earlier = tensors.get("sum", param.new_full(param.shape, options["initial_accumulator_value"]))
    total = earlier.addcmul(gradient, gradient)
    rate = options["lr"] / (1 + numbers.get("step", 0) * options["lr_decay"])
    return {"param": param.addcdiv(gradient, total.sqrt() + options["eps"], value=-rate), "sum": total}


def _adadelta_step(options: dict[str, Any], numbers: dict[str, float], tensors: Named) -> Named:
    (param, gradient), rho, eps = _decayed(options, tensors), options["rho"], options["eps"]
    square, deltas = _mean_square(_earlier(tensors, "square_avg"), gradient, rho), _earlier(tensors, "acc_delta")
    delta = (deltas + eps).sqrt() / (square + eps).sqrt() * gradient
    state = {"square_avg": square, "acc_delta": _mean_square(deltas, delta, rho)}
    return {"param": param.sub(delta, alpha=options["lr"]), **state}


def _adamax_step(options: dict[str, Any], numbers: dict[str, float], tensors: Named) -> Named:
    (param, gradient), (beta1, beta2) = _decayed(options, tensors), options["betas"]
    mean = _earlier(tensors, "exp_avg").lerp(gradient, 1 - beta1)
    peak = (beta2 * _earlier(tensors, "exp_inf")).maximum(gradient.abs() + options["eps"])
    rate = options["lr"] / (1 - beta1 ** (numbers.get("step", 0) + 1))
    return {"param": param.addcdiv(mean, peak, value=-rate), "exp_avg": mean, "exp_inf": peak}


def _nadam_step(options: dict[str, Any], numbers: dict[str, float], tensors: Named) -> Named:
    (param, gradient), (beta1, beta2) = _decayed(options, tensors), options["betas"]
    (mean, square), step = _moments(options, tensors, gradient), numbers.get("step", 0) + 1
    mu, next_mu = (beta1 * (1 - 0.96 ** (at * options["momentum_decay"]) / 2) for at in (step, step + 1))
    product = numbers.get("mu_product", 1) * mu
    denominator = (square / (1 - beta2**step)).sqrt() + options["eps"]
    param = param.addcdiv(gradient, denominator, value=-options["lr"] * (1 - mu) / (1 - product))
    param = param.addcdiv(mean, denominator, value=-options["lr"] * next_mu / (1 - product * next_mu))
    return {"param": param, "exp_avg": mean, "exp_avg_sq": square}


def _radam_step(options: dict[str, Any], numbers: dict[str, float], tensors: Named) -> Named:
    (param, gradient), (beta1, beta2) = _decayed(options, tensors), options["betas"]
    (mean, square), step = _moments(options, tensors, gradient), numbers.get("step", 0) + 1
    direction, longest = mean / (1 - beta1**step), 2 / (1 - beta2) - 1
    # This is the length of the simple moving average that the second moment stands for.
    length = longest - 2 * step * beta2**step / (1 - beta2**step)
    if length > 5:
        rectification = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
        direction = direction * (rectification * (1 - beta2**step)) ** 0.5 / (square.sqrt() + options["eps"])
    return {"param": param.sub(direction, alpha=options["lr"]), "exp_avg": mean, "exp_avg_sq": square}


# Each of these treats every element alone, so a sample of a parameter steps as it does within the whole.
_FORMULAS: dict[str, Formula] = {
    "SGD": sgd_step,
    "Adam": adam_step,
    "AdamW": _adamw_step,
    "RMSprop": _rmsprop_step,
    "Adagrad": _adagrad_step,
    "Adadelta": _adadelta_step,
    "Adamax": _adamax_step,
    "NAdam": _nadam_step,
    "RAdam": _radam_step,
}


def step_formula(optimizer: Optimizer) -> Formula | None:
    """Returns the formula for the `step` method that this optimizer has, or None if there is none."""
    step = inspect.unwrap(type(optimizer).step)
    if not step.__module__.startswith("torch.optim."):
        return None
    formula = _FORMULAS.get(step.__qualname__.partition(".")[0])
    # With `capturable`, these work out their coefficients in float32, where 1 - beta2**step loses most of its digits.
    if formula in (_nadam_step, _radam_step) and any(group.get("capturable") for group in optimizer.param_groups):
        return None
    return formula


def separate_decay(formula: Formula, options: dict[str, Any]) -> float:
    """Returns the share by which a step shrinks the weights in a multiplication of its own, which is rounded alone."""
    is_decoupled = formula is _adamw_step or options.get("decoupled_weight_decay")
    return options["lr"] * options["weight_decay"] if is_decoupled and not options.get("fused") else 0.0


def learning_rate(group: dict[str, Any]) -> Any:
    """Schedule-free optimizers warm up by themselves, and Adafactor may have no rate, which counts as a steady one."""
    rate = group.get("scheduled_lr", group.get("lr"))
    return 1.0 if rate is None else rate
