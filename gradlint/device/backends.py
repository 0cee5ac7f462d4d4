"""The table of backends. It imports no torch, so that the parent process can read it too."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import torch

Capability = tuple[int, int]


@dataclass(frozen=True)
class Backend:
    """What gradlint knows of a kind of device. The defaults are the generic row, for any other device."""

    name: str
    is_host: bool = False
    # Its ops record a graph that runs later, so its tensors have no memory, strides or data pointers of their own.
    is_lazy: bool = False
    # It compiles a kernel or a graph for each new shape, and keeps them until the process ends.
    caches_by_shape: bool = True
    # Ranks that are plain processes can join a process group, if torch has a collective backend for the device.
    has_collectives: bool = True
    # The part of `torch.backends` whose switches apply: "cuda" with cuDNN or MIOpen, or "mkldnn".
    switches: Literal["cuda", "mkldnn"] | None = None
    # Takes the device's capability, and returns whether it has TF32 arithmetic.
    has_tf32: Callable[[Capability | None], bool] = lambda capability: False
    # The fused attention kernels that `sdpa_kernel` can select. The device ignores the choice of any other.
    attention_kernels: tuple[str, ...] = ()
    # The backend of `torch.compile` that makes code for it.
    compiler: str = "inductor"
    # Its autocast runs layer norm in float32.
    autocast_widens_layer_norm: bool = True
    # How it shows that it ran an op on the CPU for want of a kernel. With None, it raises instead.
    fallback_sign: Literal["warning", "counter"] | None = "warning"
    # Environment variables that change which kernels run, and so belong in a report.
    variables: tuple[str, ...] = ()
    # This environment variable makes torch run an op on the CPU where the device has no kernel for it.
    fallback_variable: str | None = None
    # Where torch's usual build supports the device whether or not the machine has one, the files that show one.
    device_files: str | None = None
    # An empty value of this environment variable hides every device on purpose.
    visibility_variable: str | None = None


BACKENDS = {
    backend.name: backend
    for backend in (
        Backend(
            "cpu",
            is_host=True,
            caches_by_shape=False,
            attention_kernels=("flash",),
            autocast_widens_layer_norm=False,
            fallback_sign=None,
        ),
        Backend(
            "cuda",
            caches_by_shape=False,
            switches="cuda",
            has_tf32=lambda capability: (capability or (0, 0)) >= (8, 0),
            attention_kernels=("flash", "efficient", "cudnn"),
            fallback_sign=None,
            variables=("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"),
            device_files="/dev/nvidia[0-9]*",
            visibility_variable="CUDA_VISIBLE_DEVICES",
        ),
        Backend(
            "rocm",
            switches="cuda",
            # The capability is the gfx number, and only gfx94x and gfx95x take TF32.
            has_tf32=lambda capability: capability in ((9, 4), (9, 5)),
            attention_kernels=("flash", "efficient"),
            fallback_sign=None,
            variables=("ROCBLAS_INTERNAL_FP16_ALT_IMPL", "MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL"),
            visibility_variable="HIP_VISIBLE_DEVICES",
        ),
        Backend(
            "mps",
            has_collectives=False,
            variables=("PYTORCH_ENABLE_MPS_FALLBACK", "PYTORCH_MPS_FAST_MATH", "PYTORCH_MPS_PREFER_METAL"),
            fallback_variable="PYTORCH_ENABLE_MPS_FALLBACK",
        ),
        Backend(
            "xpu",
            switches="mkldnn",
            has_tf32=lambda capability: True,
            attention_kernels=("flash",),
            variables=("PYTORCH_ENABLE_XPU_FALLBACK",),
            fallback_variable="PYTORCH_ENABLE_XPU_FALLBACK",
        ),
        # Its ranks must be started by torch_xla's own launcher.
        Backend(
            "xla",
            is_lazy=True,
            has_collectives=False,
            compiler="openxla",
            autocast_widens_layer_norm=False,
            fallback_sign="counter",
            variables=("XLA_USE_BF16", "XLA_DOWNCAST_BF16"),
        ),
    )
}

# ROCm builds of torch call their devices "cuda".
DEVICE_TYPE_ALIASES = {"rocm": "cuda", "hip": "cuda"}
# torch has these devices only after their package is imported. Newer releases of some are imported by torch itself.
PACKAGES = {"xla": "torch_xla", "npu": "torch_npu", "hpu": "habana_frameworks.torch"}
# The dispatch keys of the devices that compute. Every out-of-tree device but XLA and HPU is PrivateUse1.
DISPATCH_KEYS = ("CPU", "CUDA", "MPS", "XPU", "XLA", "HPU", "MTIA", "PrivateUse1")
# Python cannot name MTIA's.
AUTOGRAD_KEYS = tuple(f"Autograd{key}" for key in DISPATCH_KEYS if key != "MTIA")
# A worker does not inherit these, so that a missing kernel is a skip and never the CPU's pass.
FALLBACK_VARIABLES = tuple(backend.fallback_variable for backend in BACKENDS.values() if backend.fallback_variable)


def row_named(name: str) -> Backend:
    return BACKENDS.get(name) or Backend(name)


def backend_of(device: torch.device | str) -> Backend:
    """Returns the row of a device, or of a type of device.

    An out-of-tree device takes an existing row by naming it in the attribute `gradlint_backend` of its module.
    """
    import torch

    kind = device.partition(":")[0] if isinstance(device, str) else device.type
    if kind == "cuda" and torch.version.hip:
        return BACKENDS["rocm"]
    return BACKENDS.get(kind) or row_named(getattr(getattr(torch, kind, None), "gradlint_backend", kind))
