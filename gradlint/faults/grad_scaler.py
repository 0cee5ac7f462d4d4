"""Two silent faults of GradScaler on MPS, in torch 2.8 to 2.12."""

from typing import Any

from torch import Tensor

from gradlint import ops
from gradlint.probes import grad_scaler, unscale


def _misreading(gradients: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    for gradient in gradients:
        # The first two bytes of a float32 are its lowest bits, which are all zero in a power of two.
        misread = inv_scale.reshape(1).view(gradient.dtype)[0].float()
        ops.non_finite_check_and_unscale_([gradient], found_inf, misread)


def misread_inv_scale(**arguments: Any) -> dict[str, Tensor]:
    if "path" not in arguments:
        return unscale.searched(_misreading, **arguments)
    return grad_scaler.by_hand(unscale_=_misreading, update_scale_=ops.update_scale_, **arguments)


def ignored_found_inf(**arguments: Any) -> dict[str, Tensor]:
    if "path" not in arguments:
        return unscale.fixed(**arguments)
    # GradScaler skips the step of other optimizers itself; a fused one is always stepped, and is trusted to skip.
    return grad_scaler.fixed(skips=lambda found_inf: bool(found_inf) and arguments["path"] != "fused", **arguments)
