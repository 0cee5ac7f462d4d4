"""A worker's membership of the default process group."""

from __future__ import annotations

import os
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from gradlint.environment import device_count
from gradlint.errors import Unsupported
from gradlint.runner.messages import Group

# The parent keeps the time limit, so torch's own must never be the first to end a case.
_PATIENCE = timedelta(days=1)


def has_nccl(device: torch.device) -> bool:
    return device.type == "cuda" and dist.is_available() and dist.is_nccl_available()


def _listen_on_loopback() -> None:
    addresses = psutil.net_if_addrs()
    loopback = next(name for name in addresses if any(a.address == "127.0.0.1" for a in addresses[name]))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)


def _select(device: torch.device) -> None:
    if device.type in ("cuda", "xpu"):
        torch.get_device_module(device.type).set_device(device)


class Membership:
    """Keeps a group for as long as consecutive cases use it, since NCCL takes seconds to form one."""

    def __init__(self, home: torch.device) -> None:
        self._home = self._device = home
        self._group: Group | None = None
        _select(home)

    def join(self, group: Group | None) -> torch.device:
        """Enters `group`, or none, and returns the device that this worker examines there."""
        if group != self._group:
            if self._group:
                dist.destroy_process_group()
            self._group, self._device = None, self._home
            _select(self._home)
            if group:
                self._enter(group)
        return self._device

    def _enter(self, group: Group) -> None:
        if not (dist.is_available() and dist.is_gloo_available()):
            raise Unsupported("this build of torch has no torch.distributed")
        if self._home.type not in ("cpu", "cuda"):
            raise Unsupported(f"gloo and NCCL have no collectives for {self._home.type} tensors")
        store: dist.Store
        if group.torchrun:
            server = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_PATIENCE)
            store = dist.PrefixStore(group.name, server)
        else:
            _listen_on_loopback()
            store = dist.FileStore(group.name, group.size)
            if group.nccl:
                self._device = torch.device("cuda", (self._home.index + group.rank) % device_count("cuda"))
                _select(self._device)
        backend = "nccl" if group.nccl else "gloo"
        dist.init_process_group(backend, store=store, rank=group.rank, world_size=group.size, timeout=_PATIENCE)
        self._group = group
