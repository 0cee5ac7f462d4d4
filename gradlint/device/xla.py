"""torch_xla registers no `torch.xla` module, so this file gives it the functions of a device module."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch
from torch import Tensor


def _model() -> Any:
    return import_module("torch_xla.core.xla_model")


def is_available() -> bool:
    return device_count() > 0


def device_count() -> int:
    return int(import_module("torch_xla").device_count())


def get_device_name(device: torch.device) -> str:
    return f"XLA {import_module('torch_xla.runtime').device_type()}"


def get_rng_state(device: torch.device) -> Tensor:
    return torch.tensor(_model().get_rng_state(str(device)), dtype=torch.uint64, device="cpu")


def set_rng_state(state: Tensor, device: torch.device) -> None:
    _model().set_rng_state(state.item(), str(device))


def synchronize(device: torch.device | None = None) -> None:
    import_module("torch_xla").sync(wait=True)
