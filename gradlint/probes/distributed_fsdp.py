"""FSDP2."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pydantic import Field

from gradlint.probes import Workload
from gradlint.probes.distributed import DataParallel, my_rows, network, sharder, single_process

if TYPE_CHECKING:
    from torch import Tensor


def fsdp_gradients(
    input: Tensor, grad_output: Tensor, shares: tuple[int, ...], clip: float, half_reduce: bool, **weights: Tensor
) -> dict[str, Tensor]:
    """Parameters are float32, and are cast to the dtype of `input` for the forward and backward passes."""
    import torch
    from torch.distributed import fsdp

    shard = sharder(input)
    model: Any = network(**weights).float()
    policy = fsdp.MixedPrecisionPolicy(input.dtype, reduce_dtype=input.dtype if half_reduce else torch.float32)
    for module in (model[0], model):
        shard(module, mp_policy=policy)
    model(my_rows(input, shares)).backward(my_rows(grad_output, shares))
    found: dict[str, Any] = {"norm": torch.nn.utils.clip_grad_norm_(model.parameters(), clip)} if clip else {}
    found |= zip(("first", "bias", "second"), (parameter.grad for parameter in model.parameters()), strict=True)
    # They were computed in the dtype of `input`, and are judged at that precision.
    return {name: sharded.full_tensor().to(input.dtype) for name, sharded in found.items()}


def clipped_single_process(clip: float, **arguments: Any) -> dict[str, Tensor]:
    import torch

    gradients = single_process(**arguments)
    if not clip:
        return gradients
    norm = torch.linalg.vector_norm(torch.cat([gradient.flatten() for gradient in gradients.values()]))
    factor = (clip / (norm + 1e-6)).clamp(max=1)
    return {"norm": norm, **{name: gradient * factor for name, gradient in gradients.items()}}


class Fsdp(DataParallel):
    """FSDP2 with uneven shards, mixed precision and clipping, against the gradient of one process.

    No dimension divides by the number of ranks, so the last shard is padded. Clipping must use the norm of the whole
    gradient, and not that of each rank's shard.
    """

    name = "fsdp"
    variants = ({"clip": 0.5}, {"clip": 0.5, "world_size": 3}, {"half_reduce": True, "dtype": ("float16", "bfloat16")})

    clip: float = Field(0.0, ge=0, description="Clip the gradient to this norm; 0 does not clip.")
    half_reduce: bool = Field(False, description="Reduce-scatter in the case's dtype, and not in float32.")

    def workload(self) -> Workload:
        options = {"shares": self.shares, "clip": self.clip, "half_reduce": self.half_reduce}
        scratch = sum(self.shares) * self.hidden
        return Workload(fsdp_gradients, self.inputs(), options, reference=clipped_single_process, scratch=scratch)
