"""Divides a formula's work into chunks, so that its temporaries stay small."""

from collections.abc import Sequence

import torch
from torch import Tensor

# A chunk's largest temporary has about this many elements.
ELEMENTS = 1 << 23


def chunks(length: int, elements_each: int) -> list[slice]:
    """Returns slices that cover an axis, of which one step takes `elements_each` elements. There is at least one."""
    step = max(ELEMENTS // max(elements_each, 1), 1)
    return [slice(start, min(start + step, length)) for start in range(0, max(length, 1), step)]


def joined(pieces: Sequence[Tensor], dim: int = 0) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim)
