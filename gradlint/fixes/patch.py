"""Puts the fixed kernels in place of torch's, for the whole process."""

import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec

import torch

from gradlint.device.backends import AUTOGRAD_KEYS, DISPATCH_KEYS
from gradlint.device.discovery import import_packages
from gradlint.errors import InputError, unknown
from gradlint.fixes.overrides import AUTOGRAD_OVERRIDES, OVERRIDES
from gradlint.torch_private import unregister

_lock = threading.Lock()
_entries: Counter[str] = Counter()
_installed: dict[str, ExitStack] = {}


@contextmanager
def patch(*names: str) -> Iterator[None]:
    """Routes the named ops, or all of them, through the fixed kernels, however a model calls them.

    The names are roi_align, embedding, embedding_bag, layer_norm, sync_batch_norm and grad_scaler. Keep the backward
    pass inside the block too. Blocks may nest and overlap; an op is torch's own again when the last one ends.
    """
    for name in names:
        if name not in OVERRIDES:
            raise InputError(unknown("op", str(name), OVERRIDES))
    has_torchvision = find_spec("torchvision") is not None
    if "roi_align" in names and not has_torchvision:
        raise InputError("patch('roi_align') replaces torchvision's op, but torchvision is not installed")
    with ExitStack() as stack:
        for name in names or [name for name in OVERRIDES if name != "roi_align" or has_torchvision]:
            stack.enter_context(_entered(name))
        yield


@contextmanager
def _entered(name: str) -> Iterator[None]:
    with _lock:
        if not _entries[name]:
            _installed[name] = _install(name)
        _entries[name] += 1
    try:
        yield
    finally:
        with _lock:
            _entries[name] -= 1
            if not _entries[name]:
                _installed.pop(name).close()


def _install(name: str) -> ExitStack:
    # A later import would register its kernels over these.
    import_packages()
    if name == "roi_align":
        import_module("torchvision")
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for qualified, kernel in OVERRIDES[name].items():
            namespace, op = qualified.split("::")
            library = torch.library.Library(namespace, "IMPL")
            undo.callback(unregister, library)
            for key in DISPATCH_KEYS:
                library.impl(op, kernel, key)
            if qualified in AUTOGRAD_OVERRIDES:
                for key in AUTOGRAD_KEYS:
                    library.impl(op, AUTOGRAD_OVERRIDES[qualified], key)
        return undo.pop_all()
