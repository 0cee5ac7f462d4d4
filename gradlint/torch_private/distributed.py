"""Looks inside process groups and DTensors."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

# These are the methods of a process group behind `all_gather` and `all_gather_into_tensor`, in one version or another.
GATHER_METHODS = ("allgather", "_allgather_base", "all_gather_single")


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def before_process_group_ends(callback: Any) -> AbstractContextManager[Any]:
    """Inside this block, `destroy_process_group` runs `callback()` while the rank and the store can still be read.

    Programs bind that function at import, so a patch of its name would miss them.
    """
    from unittest.mock import patch

    if not torch.distributed.is_available():
        return nullcontext()
    c10d = torch.distributed.distributed_c10d
    update = c10d._update_default_pg

    def hooked_update(group: Any) -> None:
        if group is None:
            callback()
        update(group)

    return patch.object(c10d, "_update_default_pg", hooked_update)


def holds_local_norm(placement: Any) -> bool:
    """Returns whether a DTensor with this placement holds, on each rank, the norm of that rank's shards."""
    return type(placement).__name__ == "_NormPartial" or getattr(placement, "reduce_op", None) == "max"


def shard_offset(tensor: Any) -> int | None:
    """Returns the first row that this rank holds of a DTensor, or None unless it is one that is split by rows alone."""
    if not hasattr(tensor, "placements"):
        return None
    mesh, first, rows = tensor.device_mesh, 0, tensor.shape[0] if tensor.dim() else 1
    for dim, (placement, index) in enumerate(zip(tensor.placements, mesh.get_coordinate(), strict=True)):
        if type(placement).__name__ == "Shard" and placement.dim == 0:
            chunk = -(-rows // mesh.size(dim))
            skipped = min(index * chunk, rows)
            first, rows = first + skipped, min(chunk, rows - skipped)
        elif not placement.is_replicate():
            return None
    return int(first)
