"""torch_xla registers no `torch.xla` module, so this file gives it the functions of a device module.

It also holds the two things that only a lazy device needs: running the recorded graph, and counting fallbacks.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from gradlint.torch_private import unobserved


def _model() -> Any:
    return import_module("torch_xla.core.xla_model")


def is_available() -> bool:
    return device_count() > 0


def device_count() -> int:
    return int(import_module("torch_xla").device_count())


def get_device_name(device: torch.device) -> str:
    return f"XLA {import_module('torch_xla.runtime').device_type()}"


def float32_operand_roundoff() -> float:
    """Returns the unit roundoff of a product's float32 operands, as `torch_xla.backends` documents it for a TPU."""
    if import_module("torch_xla.runtime").device_type() != "TPU":
        return 0.0
    read = getattr(import_module("torch_xla")._XLAC, "_xla_get_mat_mul_precision", lambda: "default")
    return {"default": 2.0**-8, "high": 2.0**-14}.get(read(), 0.0)


def get_rng_state(device: torch.device) -> Tensor:
    """Returns the seed of this step, and the running seed that the step's draws so far have made of it.

    torch_xla's own state is only the running seed. Setting that would change the seeds of all later steps.
    """
    running = _model().get_rng_state(str(device))
    # This puts the running seed back to the step's.
    import_module("torch_xla")._XLAC._get_base_seed_as_tensor(str(device))
    state = torch.tensor([_model().get_rng_state(str(device)), running], dtype=torch.uint64, device="cpu")
    set_rng_state(state, device)
    return state


def set_rng_state(state: Tensor, device: torch.device) -> None:
    with unobserved():
        of_step, running = state.tolist()
        _model().set_rng_state(of_step, str(device))
        # Each draw advances the running seed once. These are never computed.
        while _model().get_rng_state(str(device)) != running:
            torch.rand((), device=device)


def manual_seed(seed: int) -> None:
    import_module("torch_xla").manual_seed(seed)


def synchronize(device: torch.device | None = None) -> None:
    import_module("torch_xla").sync(wait=True)


def compute(tensors: Iterable[Tensor]) -> None:
    """Runs the one graph that gives all these tensors. Unlike `torch_xla.sync`, it leaves other tensors pending."""
    import_module("torch_xla")._XLAC._xla_sync_multi(list(tensors), devices=[], wait=True, sync_xla_data=True)


def _fallback_counts() -> dict[str, int]:
    metrics = import_module("torch_xla.debug.metrics")
    # Reading a number from a tensor is counted as a fallback too.
    names = set(metrics.executed_fallback_ops()) - {"aten::_local_scalar_dense"}
    return {name: metrics.counter_value(name) for name in sorted(names)}


@contextmanager
def counted_fallbacks() -> Iterator[list[str]]:
    """Yields a list, which after the block names the ops that torch_xla had no lowering for."""
    found: list[str] = []
    before = _fallback_counts()
    yield found
    found += [name for name, count in _fallback_counts().items() if count != before.get(name)]
