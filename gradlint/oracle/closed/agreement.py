"""Clears the tensors of a run that agree with those of another implementation, at the same or a similar precision.

That takes one more forward and backward pass, where differences take dozens. It never convicts, since the other
implementation may be the one at fault.
"""

from __future__ import annotations

import math
from statistics import median

from torch import Tensor
from torch.linalg import vector_norm

from gradlint.call.replay import Named
from gradlint.call.tensors import at_least_single
from gradlint.oracle import constants
from gradlint.oracle.chunks import chunks
from gradlint.oracle.closed.slopes import norm
from gradlint.results import Comparison


def norms(got: Tensor, other: Tensor) -> tuple[float, float, float]:
    """Returns the norms of both tensors and of their difference, which is infinite where only one is finite."""
    parts = []
    for ours, theirs in chunks(got, other):
        ours, theirs = at_least_single(ours.to(theirs.device)), at_least_single(theirs)
        is_alike = bool((ours.isfinite() == theirs.isfinite()).all())
        parts.append((norm(ours), norm(theirs), norm(ours - theirs) if is_alike else math.inf))
    own, others, gap = (math.hypot(*column) for column in zip(*parts, strict=True))
    return own, others, gap


def _is_wrong_in_places(got: Tensor, other: Tensor, size: float) -> bool:
    """Returns whether a row is far off, or an element of some size is zero. A norm of all the rest would hide that."""
    width = got.shape[-1] if got.dim() and got.shape[-1] >= constants.ROW_LENGTH else got.numel()
    typical = size / math.sqrt(got.numel())
    for ours, theirs in chunks(got, other, width=width):
        ours, theirs = ((at_least_single(t.to(theirs.device)) / typical).nan_to_num(0, 0, 0) for t in (ours, theirs))
        sizes = vector_norm(theirs, dim=-1).clamp(min=math.sqrt(width) / constants.PASS)
        if (vector_norm(ours - theirs, dim=-1) > constants.ROW_ERROR / 2 * sizes).any():
            return True
        # Terms that cancel in half precision leave a zero now and then, but not many together.
        if ((ours == 0) & (theirs.abs() > 0.5)).sum() >= constants.ROW_LENGTH:
            return True
    return False


def agreeing(observed: Named, other: Named, unit: float) -> dict[str, Comparison]:
    """Returns a pass for each tensor that is as near to the other run's as this unit roundoff lets anything pass."""
    names = [name for name, tensor in observed.items() if name in other and other[name].shape == tensor.shape]
    measured = {name: norms(observed[name], other[name]) for name in names if observed[name].numel()}
    typical = median([size / math.sqrt(observed[name].numel()) for name, (_, size, _) in measured.items()] or [0.0])
    limit, found = constants.largest_passing_error(unit), {}
    for name, (own, size, gap) in measured.items():
        passed = Comparison(name=name, ratio=None, error=None, excess=None, examined=1.0)
        roundoff = constants.floor(unit) * typical * math.sqrt(observed[name].numel())
        # Noise adds to a norm only in second order, so the norms show a wrong scale far below the limit.
        if size and gap <= limit * size and abs(own - size) <= max(constants.FAIL_ERROR * size, gap / 2):
            if _is_wrong_in_places(observed[name], other[name], size):
                continue
            figures = {"ratio": own / size, "error": gap / size, "excess": constants.PASS * gap / (limit * size)}
            found[name] = passed.model_copy(update=figures | {"resolution": limit})
        # Both are what is left of terms that cancel, as the gradient of the bias of attention's keys is.
        elif size / 2 <= gap < math.inf and max(own, size) <= min(roundoff, constants.PASS * min(own, size)):
            found[name] = passed
    return found
