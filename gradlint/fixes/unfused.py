"""Takes the steps of a fused optimizer on its ordinary path."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradlint.fixes.remedies import dtype_of
from gradlint.report.cures import Cure

STRIDED, SCALER = "strided", "scaler"


def _is_strided(param: Tensor, *others: Tensor | None) -> bool:
    """A fused kernel walks a parameter, its gradient and its state as flat memory, so all must be dense and alike."""
    dense = torch.empty_like(param, device="meta").stride()
    return any(t.stride() != dense for t in (param, *others) if t is not None and t.shape == param.shape)


def _applies(cure: Cure, lists: Sequence[Any], options: dict[str, Any]) -> bool:
    """`lists` holds the parameters, their gradients and each part of their state. A part not in use is empty."""
    if cure.only == SCALER and options.get("found_inf") is None:
        return False
    rows = zip(*(each for each in lists if isinstance(each, list) and each), strict=True)
    own = (row for row in rows if row[0].device.type == cure.device and dtype_of(row[0]) == cure.dtype)
    return any(cure.only != STRIDED or _is_strided(*row) for row in own)


def cured_step(
    step: Callable[..., None],
    cures: Sequence[Cure],
    params: list[Tensor],
    grads: list[Tensor],
    *state: Any,
    **options: Any,
) -> None:
    """Calls `step`, which is a function such as `torch.optim.sgd.sgd`, without `fused` if one of the cures applies."""
    # AdamW's step has become Adam's with an option.
    optimizer = "adamw" if options.get("decoupled_weight_decay") else step.__name__
    own = (cure for cure in cures if cure.op.lower() == optimizer)
    if options.get("fused") and any(_applies(cure, (params, grads, *state), options) for cure in own):
        # A GradScaler leaves it to a fused optimizer to skip the step and to unscale.
        if options.get("found_inf"):
            return
        if (scale := options.get("grad_scale")) is not None:
            for grad in grads:
                grad.div_(scale.to(grad.device))
        options |= {"fused": None, "foreach": None, "grad_scale": None, "found_inf": None}
    step(params, grads, *state, **options)
