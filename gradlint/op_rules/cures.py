"""What the cures need to know about particular ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gradlint.torch_private import Given

# Takes an op's arguments by name, and returns its result.
Kernel = Callable[[Given], Any]

ATTENTION = "scaled_dot_product_attention"
# These only copy or convert a tensor on its way to the op that is examined.
COPIES = frozenset({"clone", "contiguous", "copy_", "detach", "detach_", "to", "_to_copy"})
# The forward of these only copies values, so they need no cure where no gradient is wanted.
EXACT_FORWARD = frozenset({"index", "index_select", "gather"})
# The `weight` of these is a constant, and not that of a layer.
LOSSES = frozenset({"cross_entropy_loss", "nll_loss_nd", "kl_div", "ctc_loss"})
# The optimizer of each fused kernel. Its step is the function of the same name, in lower case, in `torch.optim`.
FUSED_OPTIMIZERS = {
    "_fused_sgd_": "SGD",
    "_fused_adam_": "Adam",
    "_fused_adamw_": "AdamW",
    "_fused_adagrad_": "Adagrad",
}

_PYTHON_NAMES = {"grid_sampler": "grid_sample", "cross_entropy_loss": "cross_entropy", "nll_loss_nd": "nll_loss"}


def python_name(op: str) -> str:
    """Returns the name of the function that users call to run this op."""
    return "interpolate" if "upsample_" in op else _PYTHON_NAMES.get(op, op.rpartition(".")[2])


def _on_the_src_that_is_read(kernel: Kernel, given: Given) -> Any:
    """The backward of `scatter_reduce` assumes that the index reads all of `src`."""
    return kernel(given | {"src": given["src"][tuple(slice(length) for length in given["index"].shape)]})


def _transposed_if_one_pixel_wide(kernel: Kernel, given: Given) -> Any:
    """Antialiased interpolation to a single column repeats its first row. To a single row, it is sound."""
    # The overload that takes an `input` only works out the size, and calls the one that takes `self`.
    if "self" not in given or given["output_size"][1] != 1:
        return kernel(given)
    scales = {"scales_h": given.get("scales_w"), "scales_w": given.get("scales_h")}
    return kernel(given | {"self": given["self"].mT, "output_size": given["output_size"][::-1]} | scales).mT


def _with_no_empty_row(kernel: Kernel, given: Given) -> Any:
    """A query that may attend to nothing is NaN in some kernels. Here it attends to all, and its result is zeroed."""
    if (mask := given.get("attn_mask")) is None:
        return kernel(given)
    is_bool = mask.dtype == torch.bool
    is_empty = (~mask if is_bool else mask.isneginf()).all(-1, keepdim=True)
    return kernel(given | {"attn_mask": mask.masked_fill(is_empty, is_bool)}).masked_fill(is_empty, 0)


class Rewrite(NamedTuple):
    """Computes what an op does through the same op, on arguments for which that is sound."""

    run: Callable[[Kernel, Given], Any]
    # The same change, as a line of the user's code.
    line: str


_TRANSPOSED = Rewrite(_transposed_if_one_pixel_wide, "y = interpolate(x.mT, size=(width, height), ...).mT")
# The equivalent form of any other op is torch's own decomposition of it, if there is one.
REWRITES = {
    ATTENTION: Rewrite(_with_no_empty_row, "let each query attend to some key, and zero the rows of y that had none"),
    "scatter_reduce": Rewrite(_on_the_src_that_is_read, "src = src[tuple(slice(n) for n in index.shape)]"),
    "_upsample_bilinear2d_aa": _TRANSPOSED,
    "_upsample_bicubic2d_aa": _TRANSPOSED,
}
