"""Which torch functions and autograd Functions the audit records, and which it only passes on."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from gradlint.op_rules.names import public_name

# These compute nothing from the values of their inputs, or change something other than values.
_UNWATCHED = frozenset(
    """size dim numel stride item tolist numpy len bool repr format hash array deepcopy reduce_ex setstate detach
    detach_ requires_grad_ retain_grad share_memory_ pin_memory record_stream set_ resize_ resize_as_ apply_ map_
    as_strided as_strided_ squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ zero_ fill_ zeros_like ones_like
    full_like new new_zeros new_ones new_full new_tensor rand_like randn_like randint_like uniform_ normal_ bernoulli_
    exponential_ random_ module_load tensor data_ptr element_size untyped_storage storage_offset
    empty empty_like empty_permuted empty_quantized empty_strided new_empty new_empty_strided
    _empty_affine_quantized _empty_per_channel_affine_quantized
    is_coalesced is_complex is_conj is_contiguous is_distributed is_floating_point is_inference is_neg is_nonzero
    is_pinned is_same_size is_set_to is_shared is_signed register_hook register_post_accumulate_grad_hook
    _amp_foreach_non_finite_check_and_unscale_ _amp_update_scale_""".split()  # noqa: SIM905
)
# No other property of a tensor has a gradient to check.
_WATCHED_PROPERTIES = ("T", "mT", "H", "mH", "real", "imag")

# An op of `torch.ops.NAMESPACE` gives `torch._ops.NAMESPACE` as its module.
_COLLECTIVE_PACKAGES = (
    "torch.distributed",
    "torch._C._distributed_c10d",
    "torch._ops.c10d",
    "torch._ops.c10d_functional",
    "torch._ops._c10d_functional",
    "torch._ops._c10d_functional_autograd",
    "torch._ops.symm_mem",
)
_UNWATCHED_PACKAGES = (
    *_COLLECTIVE_PACKAGES,
    "torch.nn.init",
    "torch.profiler",
    "torch.autograd.profiler",
    "torch._ops.profiler",
)
# The autograd Functions in these only pass tensors on, or run other calls, which are then recorded one by one.
_PLUMBING_PACKAGES = ("torch.nn.modules", "torch.nn.parallel", "torch.distributed", "torch.utils.checkpoint")
_NOT_PLUMBING = ("SyncBatchNorm", "CrossMapLRN2d")
# These join a tensor and its tangent, or part them, and compute nothing.
DUAL_PLUMBING = ("_make_dual", "_unpack_dual")


def _is_defined_in(fn: Any, packages: tuple[str, ...]) -> bool:
    module = str(getattr(fn, "__module__", ""))
    return any(module == package or module.startswith(f"{package}.") for package in packages)


@lru_cache(maxsize=4096)
def is_watched(fn: Any) -> bool:
    """Returns whether the audit records calls of this torch function."""
    if getattr(fn, "__name__", "") in ("__get__", "__set__"):
        return public_name(fn) in _WATCHED_PROPERTIES
    return public_name(fn) not in _UNWATCHED and not _is_defined_in(fn, _UNWATCHED_PACKAGES)


def is_collective(fn: Any) -> bool:
    """Returns whether this torch function may communicate with other ranks."""
    return _is_defined_in(fn, _COLLECTIVE_PACKAGES)


def is_plumbing(function: type) -> bool:
    """Returns whether this autograd Function is one of torch's own that compute nothing themselves."""
    return _is_defined_in(function, _PLUMBING_PACKAGES) and function.__name__ not in _NOT_PLUMBING
