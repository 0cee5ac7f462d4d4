"""This is `torch.standin`. It has the parts of `torch.cuda` that torch and gradlint ask of a device's module."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

from torch_standin.library import COUNTERS, state
from torch_standin.profiles import chosen

NAME = "standin"
gradlint_backend = chosen.backend
default_generators = []
# torch.utils.checkpoint saves the state of a device's generator only if this is true. torch.mps does not have it.
_initialized = chosen.backend != "mps"

Stream = torch.Stream
Event = torch.Event
current_stream = torch.accelerator.current_stream
current_device = torch.accelerator.current_device_index
set_device = torch.accelerator.set_device_index
synchronize = torch.accelerator.synchronize
empty_cache = torch.accelerator.empty_cache
memory_allocated = torch.accelerator.memory_allocated
max_memory_allocated = torch.accelerator.max_memory_allocated
mem_get_info = torch.accelerator.get_memory_info


def is_available():
    return state.device_count > 0


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return state.device_count


def get_device_name(device=None):
    return f"stand-in for {chosen.imitates}"


def get_device_capability(device=None):
    return chosen.capability


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def device(device):
    return torch.accelerator.device_index(_index(device))


@contextmanager
def stream(stream):
    before = current_stream()
    torch.accelerator.set_stream(stream or before)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def get_rng_state(device=None):
    return default_generators[_index(device)].get_state()


def set_rng_state(new_state, device=None):
    default_generators[_index(device)].set_state(new_state)


def manual_seed_all(seed):
    for generator in default_generators:
        generator.manual_seed(seed)


def is_current_stream_capturing():
    return bool(state.capturing)


@contextmanager
def capture():
    """Imitates the capture of a CUDA graph: a sync raises, and is counted in case its exception is swallowed.

    Kernels still run, and there is no graph to replay.
    """
    state.capturing = True
    try:
        yield
    finally:
        state.capturing = False


@contextmanager
def counted():
    """Yields a record that, once the block ends, holds how much each of `library.COUNTERS` grew in it."""
    before = {name: getattr(state, name) for name in COUNTERS}
    counts = SimpleNamespace()
    try:
        yield counts
    finally:
        vars(counts).update({name: getattr(state, name) - before[name] for name in COUNTERS})
