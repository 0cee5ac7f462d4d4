"""GradScaler's two ops, as drop-ins."""

from collections.abc import Sequence

from torch import Tensor

from gradlint.fixes.registry import define, is_functionalized
from gradlint.native import grad_scaler as kernels

_unscale = define(
    "non_finite_check_and_unscale_(Tensor(a!)[] grads, Tensor(b!) found_inf, Tensor inv_scale) -> ()",
    kernels.non_finite_check_and_unscale_,
    lambda *_: None,
    mutates=("grads", "found_inf"),
)
_update_scale = define(
    "update_scale_(Tensor(a!) scale, Tensor(b!) growth_tracker, Tensor found_inf, float growth_factor, "
    "float backoff_factor, int growth_interval) -> ()",
    kernels.update_scale,
    lambda *_: None,
    mutates=("scale", "growth_tracker"),
)


def non_finite_check_and_unscale_(grads: Sequence[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    """Sets `found_inf` to 1 if any element is Inf or NaN, and then multiplies every element by `inv_scale`."""
    unscale = kernels.non_finite_check_and_unscale_ if is_functionalized(found_inf) else _unscale
    unscale(list(grads), found_inf, inv_scale)


def update_scale_(
    scale: Tensor,
    growth_tracker: Tensor,
    found_inf: Tensor,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
) -> Tensor:
    """Backs `scale` off after an overflow, or grows it after `growth_interval` clean steps if it stays finite."""
    update = kernels.update_scale if is_functionalized(scale) else _update_scale
    update(scale, growth_tracker, found_inf, growth_factor, backoff_factor, growth_interval)
    return scale
