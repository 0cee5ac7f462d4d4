"""Carries the rules' measurements to rank 0, through the store of the process group and never by a collective."""

from __future__ import annotations

import json
import time
from contextlib import suppress
from itertools import count
from typing import Any

import torch.distributed as dist

from gradlint.torch_private import default_store

# At the end, rank 0 waits this long for the last measurements of the ranks that it has heard from.
PATIENCE_SECONDS = 10.0
_POLL_SECONDS = 0.02
# The ranks of a job begin their audits in the same order, so this tells one `watch` block from the next.
_audits = count()


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class RankExchange:
    def __init__(self) -> None:
        self._number: int | None = None

    def _key(self, rank: int) -> str:
        self._number = next(_audits) if self._number is None else self._number
        return f"gradlint/step rules/{self._number}/{rank}"

    def publish(self, measurements: dict[str, Any], is_last: bool) -> None:
        """Replaces what this rank has published before."""
        with suppress(RuntimeError):  # The store may have ended with rank 0.
            default_store().set(self._key(dist.get_rank()), json.dumps(measurements))
            if is_last:
                default_store().set(f"{self._key(dist.get_rank())}/last", "")

    def collect(self, may_wait: bool) -> dict[int, dict[str, Any]]:
        """Returns the measurements of each rank that has published any."""
        store, deadline = default_store(), time.monotonic() + (PATIENCE_SECONDS if may_wait else 0)
        with suppress(RuntimeError, ValueError):  # A fake process group's store gives no JSON back.
            keys = {rank: self._key(rank) for rank in range(world_size()) if store.check([self._key(rank)])}
            while time.monotonic() < deadline and not store.check([f"{key}/last" for key in keys.values()]):
                time.sleep(_POLL_SECONDS)
            return {rank: json.loads(store.get(key)) for rank, key in keys.items()}
        return {}
