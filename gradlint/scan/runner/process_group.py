"""Puts a worker in a process group. It joins only one, since torch keeps the first in caches and defaults."""

from __future__ import annotations

import os
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from gradlint.device.discovery import device_count
from gradlint.errors import Unsupported
from gradlint.scan.runner.messages import GroupRank

# The parent keeps the time limit, so torch's own must never be the first to end a case.
_PATIENCE = timedelta(days=1)


def has_nccl(device: torch.device) -> bool:
    return device.type == "cuda" and dist.is_available() and dist.is_nccl_available()


def _listen_on_loopback() -> None:
    addresses = psutil.net_if_addrs()
    loopback = next(name for name in addresses if any(a.address == "127.0.0.1" for a in addresses[name]))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)


def select(device: torch.device) -> None:
    if device.type in ("cuda", "xpu"):
        torch.get_device_module(device.type).set_device(device)


def join(group: GroupRank, home: torch.device) -> torch.device:
    """Forms the default process group, and returns the device that this rank examines."""
    if not (dist.is_available() and dist.is_gloo_available()):
        raise Unsupported("this build of torch has no torch.distributed")
    if home.type not in ("cpu", "cuda"):
        raise Unsupported(f"gloo and NCCL have no collectives for {home.type} tensors")
    own_gpu = group.nccl and not group.torchrun
    device = torch.device("cuda", (home.index + group.rank) % device_count("cuda")) if own_gpu else home
    if dist.is_initialized():
        return device
    store: dist.Store
    if group.torchrun:
        server = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_PATIENCE)
        store = dist.PrefixStore(group.name, server)
    else:
        _listen_on_loopback()
        store = dist.FileStore(group.name, group.size)
    select(device)
    backend = "nccl" if group.nccl else "gloo"
    dist.init_process_group(backend, store=store, rank=group.rank, world_size=group.size, timeout=_PATIENCE)
    return device
