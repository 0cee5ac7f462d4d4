"""Reads this process's place in a torchrun job from the environment."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import Store


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int = 0
    local_size: int = 1
    # The prefix of gradlint's keys in torchrun's store, which outlives a restart.
    prefix: str = "gradlint"

    @classmethod
    def current(cls) -> World | None:
        """Returns None unless torchrun started this process as one of several."""
        if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
            return None
        rank, size, local_rank, local_size = (
            int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        )
        prefix = f"gradlint/{os.environ['TORCHELASTIC_RUN_ID']}/{os.environ['TORCHELASTIC_RESTART_COUNT']}"
        return cls(rank, size, local_rank, local_size, prefix)

    def host_store(self) -> Store | None:
        """Starts the store's server on rank 0, unless torchrun hosts it. It lasts as long as the result is kept.

        A script's process group shares this server. Its own would close with the group, and lose what ranks had sent.
        """
        if self.rank or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            return None
        import torch.distributed as dist

        address, use_libuv = os.environ["MASTER_ADDR"], os.environ.get("USE_LIBUV", "1") == "1"
        port = int(os.environ["MASTER_PORT"])
        return dist.TCPStore(address, port, is_master=True, multi_tenant=True, use_libuv=use_libuv)

    def connect(self) -> Store:
        import torch.distributed as dist

        store, _, _ = next(dist.rendezvous("env://"))
        return dist.PrefixStore(self.prefix, store)
