"""Registers the device with torch."""

import atexit
import ctypes
import importlib
import os
import time

import torch

from torch_standin import module
from torch_standin.imitations import apple
from torch_standin.library import native, register, register_fallback, state
from torch_standin.profiles import chosen, fault

# These have a CPU kernel that only changes a tensor's metadata.
VIEWS = (
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "set_.source_Storage",
    "set_.source_Storage_storage_offset",
    "set_.source_Tensor",
    "is_set_to",
)
# Torch picks a backend inside these by the type of device, and knows none for this one.
CONVOLUTIONS = ("convolution", "convolution_backward")
IMITATIONS = ("products", "atomics", "attention", "recurrent", "normalization", "optimizers", "vision")


def ops_with_kernel(key):
    return set(torch._C._dispatch_get_registrations_for_dispatch_key(key))


def family(op):
    """Returns "aten::add" for "aten::add.out" and for "aten::add_.Tensor"."""
    return op.partition(".")[0].rstrip("_")


def register_kernels():
    missing = apple.ops_without_kernel() if chosen.backend == "mps" else set()
    # Left alone, torch builds an op from its `out` form. So only that form needs to be imitated, or to be missing.
    altered = set(map(family, missing | ops_with_kernel("PrivateUse2")))
    built_on_out = {op for op in ops_with_kernel("CompositeExplicitAutogradNonFunctional") if family(op) in altered}
    on_host = {op for op in ops_with_kernel("CPU") if op.startswith("aten::")} - missing - built_on_out
    on_host |= {f"aten::{op}" for op in CONVOLUTIONS}
    views = {f"aten::{op}" for op in VIEWS}
    for op in on_host - views:
        register(op, "PrivateUse1", "host")
    for op in views:
        register(op, "PrivateUse1", "view")
    for op in ops_with_kernel("SparseCPU"):
        register(op, "SparsePrivateUse1", "sparse")
    register("aten::_copy_from", "PrivateUse1", "copy")
    # The host's copy resolves these flags. Left alone, torch would resolve them first by another copy, without end.
    for flag in ("Conjugate", "Negative"):
        register("aten::_copy_from", flag, "fallthrough")


def register_collectives():
    """Lets gloo serve the device, as it does a CUDA one. It works on the host aliases of the tensors."""
    for op in ops_with_kernel("CPU"):
        if op.startswith("c10d::"):
            register(op, "PrivateUse1", "host")
    torch.distributed.Backend.backend_capability["gloo"].append(module.NAME)


def install():
    state.device_count = 0 if fault == "no_driver" else chosen.device_count
    state.has_kernel_image = fault != "no_kernel_image"
    state.corrupts_peer_copies = fault == "peer_copy"
    state.has_float64 = chosen.backend != "mps"
    state.falls_back_to_cpu = os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0") != "0"

    torch.utils.rename_privateuse1_backend(module.NAME)
    torch._register_device_module(module.NAME, module)
    torch.utils.generate_methods_for_privateuse1_backend()
    native.standin_start()
    # torch aborts if its autograd thread frees the last pass's tensors after Python has begun to shut down.
    atexit.register(time.sleep, 0.1)
    for index in range(state.device_count):
        generator = torch.Generator(f"{module.NAME}:{index}")
        native.standin_set_default_generator(index, ctypes.c_void_p(generator._cdata))
        module.default_generators.append(generator)

    for name in IMITATIONS:
        importlib.import_module(f"torch_standin.imitations.{name}")
    register_kernels()
    register_fallback("AutocastPrivateUse1", "fallthrough")
    native.standin_register_autocast(b"AutocastMPS" if chosen.backend == "mps" else b"AutocastCUDA")
    if chosen.backend == "mps":
        register_fallback("PrivateUse1", "mps_fallback")
        apple.let_grad_scaler_unscale()
    else:
        register_collectives()
