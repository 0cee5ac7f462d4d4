"""What the name and the namespace of an op say about the code behind it."""

from __future__ import annotations

from typing import Any

from gradlint.torch_private import is_higher_order

# The ops in these check their arguments, and have a float64 kernel on the host or else raise.
OPEN_NAMESPACES = frozenset({"aten", "prim", "prims", "profiler", "quantized", "torch_nn", "torchvision", "gradlint"})


# The name of each public function that may run an op with a convention, other than a selection, holds one of these.
CONVENTION_STEMS = ("cholesky", "eig", "pinv", "ctc_", "embedding", "gamma", "dirichlet", "unpool", "fake_quant")
# Dynamo traces `torch.utils.checkpoint` as this higher-order op.
CHECKPOINT = "tag_activation_checkpoint"
# These higher-order ops run a backward or a kernel that is written by hand, or made from the user's code.
_WRAP_CUSTOM_CODE = ("autograd_function_apply", "triton_kernel_wrapper", "call_torchbind", "flex_attention")


def is_foreign(op: Any) -> bool:
    """Returns whether this is a custom op, whose kernel may assume the dtype and device that it was written for."""
    # An op of `torch.ops.NAMESPACE` gives `torch._ops.NAMESPACE` as its module, and so does each of its overloads.
    package, _, namespace = str(getattr(op, "__module__", "")).rpartition(".")
    return package == "torch._ops" and namespace not in OPEN_NAMESPACES


def is_torchs_own(target: Any) -> bool:
    """Returns whether a node of a traced graph calls only code of torch's or of Python's."""
    if is_higher_order(target):
        return not target.name().startswith(_WRAP_CUSTOM_CODE)
    package = str(getattr(target, "__module__", None) or "torch").partition(".")[0]
    return package in ("torch", "_operator", "builtins", "math") and not is_foreign(target)
