"""Tells a backend's refusal of an input, which is a skip, from a fault, which is an error."""

from __future__ import annotations

import re

from gradlint.errors import first_line

_REFUSALS = (
    # There is no kernel for a dtype, a device or a mix of them.
    r"not implemented (for|on) ",
    r"is not (currently |yet )?(implemented|supported) (for|on|by|in) ",
    r"No available kernel",
    r"Could not run '",
    r"does not have a deterministic implementation",
    r"[Uu]nsupported (d|data |scalar )?type",
    r"(does not|doesn't|only) supports? .*(Half|[Bb][Ff]loat16|[Ff]loat(16|32|64)|bf16|devices?)",
    r"Cannot convert a MPS Tensor to float64",
    # Autocast lacks the device or the op.
    r"unsupported autocast device_type",
    r"unsafe to autocast",
    # The recurrent layers of cuDNN and MIOpen take only contiguous states.
    r"rnn: [hc]x is not contiguous",
    r"No execution plans support the graph",
    # oneDNN has no kernel for this dtype on this processor, as for a bfloat16 LSTM without AVX-512.
    r"could not create a primitive descriptor",
    # A fused optimizer takes only tensors that share their strides, and fused and foreach paths only some devices.
    r"must have (the )?same dtype, device, and layout",
    r"Expected at::native::check_fast_path_restrictions",
    r"`fused=True` requires",
    r"can't use the foreach API|foreach=True is not supported",
)
_REFUSAL = re.compile("|".join(_REFUSALS))
# The driver reports a fault in words that can look like a refusal: "CUDA error: operation not supported on ...".
_FAULT = re.compile(r"(CUDA|HIP|XPU) error|INTERNAL ASSERT FAILED")


def is_fault(error: BaseException) -> bool:
    """Returns whether this error is a fault of the driver or of torch, which no input excuses."""
    return bool(_FAULT.search(str(error)))


def refusal(error: BaseException) -> str | None:
    """Returns the backend's reason if this error is its refusal of an input, and None for any other error."""
    said = type(error) in (RuntimeError, TypeError) and _REFUSAL.search(str(error))
    if not (said or type(error) is NotImplementedError) or is_fault(error):
        return None
    # This drops the name of the exception, and the path of the C++ file that raised it.
    return re.sub(r"^\w+: (.*:\d+, )?", "", first_line(error))
