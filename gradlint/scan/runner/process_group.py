"""Puts a worker in a process group. It joins only one, since torch keeps the first in caches and defaults."""

from __future__ import annotations

import os
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from gradlint.device.discovery import device_count
from gradlint.device.runtime import collective_backends, select
from gradlint.errors import Unsupported
from gradlint.scan.runner.messages import GroupRank

# The parent keeps the time limit, so torch's own must never be the first to end a case.
_PATIENCE = timedelta(days=1)


def _listen_on_loopback() -> None:
    addresses = psutil.net_if_addrs()
    loopback = next(name for name in addresses if any(a.address == "127.0.0.1" for a in addresses[name]))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)


def _backend(device: torch.device, own_devices: bool) -> str:
    """Returns the best backend for these ranks, or raises Unsupported. Only gloo lets ranks share a device."""
    available = collective_backends(device)
    if not available:
        raise Unsupported(f"this torch has no collectives for {device.type} tensors")
    if not own_devices and "gloo" not in available:
        raise Unsupported(f"{available[0]} needs one {device.type} device for each rank")
    return available[0] if own_devices else "gloo"


def join(group: GroupRank, home: torch.device) -> torch.device:
    """Forms the default process group, and returns the device that this rank examines."""
    backend, device = _backend(home, group.own_devices), home
    if group.own_devices and not group.torchrun:
        device = torch.device(home.type, (home.index + group.rank) % device_count(home.type))
    store: dist.Store
    if group.torchrun:
        server = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_PATIENCE)
        store = dist.PrefixStore(group.name, server)
    else:
        _listen_on_loopback()
        store = dist.FileStore(group.name, group.size)
    select(device)
    dist.init_process_group(backend, store=store, rank=group.rank, world_size=group.size, timeout=_PATIENCE)
    # NCCL and its relatives connect their ranks only at the first collective. Its result is for the probes to judge.
    ones = torch.ones(1, device=device)
    dist.all_reduce(ones)
    ones.item()
    return device
