"""FlexAttention, whose kernel the compiler writes from a score_mod and a block mask."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from gradlint.probes import Input, Probe, Unsupported, Workload, size
from gradlint.probes.availability import refusing

if TYPE_CHECKING:
    from torch import Tensor

# These lengths are off the block size of 128, so that some blocks are partly masked.
WINDOW, DOCUMENT = 50, 135
BACKWARD_REFUSALS = ("does not support backward on", "backward is not yet supported on")
DEVICE_REFUSALS = ("FlexAttention is only supported on", "on current platform is not supported")


def modified(score: Tensor, head: Tensor, query: Tensor, key: Tensor, kind: str) -> Tensor:
    if kind == "softcap":
        return 2 * (score / 2).tanh()
    return score - (query - key).abs() / (16 * (head + 1)) if kind == "alibi" else score


def visible(query: Tensor, key: Tensor, kind: str) -> Tensor:
    if kind == "window":
        return (query >= key) & (query - key < WINDOW)
    return query // DOCUMENT == key // DOCUMENT if kind == "documents" else query >= key


def flex(query: Tensor, key: Tensor, value: Tensor, score_mod: str, mask: str) -> Tensor:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def modify(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return modified(score, head, row, column, score_mod)

    def keep(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return visible(row, column, mask)

    lengths = query.shape[2], key.shape[2]
    blocks = None if mask == "none" else create_block_mask(keep, None, None, *lengths, device=query.device)
    output: Any = flex_attention(query, key, value, modify, blocks, enable_gqa=query.shape[1] != key.shape[1])
    return output


def formula(query: Tensor, key: Tensor, value: Tensor, score_mod: str, mask: str) -> Tensor:
    import torch

    heads, rows, columns = (torch.arange(length) for length in (*query.shape[1:3], key.shape[2]))
    key, value = (t.repeat_interleave(len(heads) // t.shape[1], 1) for t in (key, value))
    scores = query @ key.mT * query.shape[-1] ** -0.5
    scores = modified(scores, heads.view(-1, 1, 1).to(scores.dtype), rows[:, None], columns, score_mod)
    if mask == "none":
        return scores.softmax(-1) @ value
    hidden = ~visible(rows[:, None], columns, mask)
    # A query that may attend to nothing gives zeros, and no gradient.
    empty = hidden.all(-1, keepdim=True)
    return scores.masked_fill(hidden & ~empty, -torch.inf).softmax(-1).masked_fill(empty, 0) @ value


@contextmanager
def flex_present(device: object) -> Iterator[None]:
    from importlib import import_module
    from unittest.mock import patch

    try:
        module = import_module("torch.nn.attention.flex_attention")
    except ImportError as error:
        raise Unsupported("this torch has no flex_attention") from error
    with (
        refusing(f"this torch has no flex_attention on {device}", DEVICE_REFUSALS),
        refusing(f"this torch has no backward for flex_attention on {device}", BACKWARD_REFUSALS),
        # Without this switch, even an uncompiled call is traced anew for each shape. A compiled call does not read it.
        # Tracing finds the tensors that a score_mod captures, which the backward needs, and these capture none.
        patch.object(module, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True, create=True),
    ):
        yield


class FlexAttention(Probe):
    """FlexAttention, with a score_mod, a block mask and shared heads.

    Its fused kernel exists only under the compile axis. Without that, torch runs an unfused form. The target `forward`
    asks for no gradient, since some devices, the CPU among them, have no backward.
    """

    name = "flex_attention"
    targets = ("backward", "forward")
    needs_compiler = True
    variants = (
        {"score_mod": "softcap", "mask": "window", "sharing": 2, "heads": 1},
        {"score_mod": "alibi", "mask": "none", "queries": 33, "batch": 2, "sharing": 2},
        {"mask": "documents", "queries": 275, "keys": 263, "heads": 1},
    )

    queries: int = size(141, "Length of the query sequence.")
    keys: int = size(150, "Length of the key sequence.")
    heads: int = size(2, "Key and value heads.", most=256)
    batch: int = size(1, "Samples in the batch.")
    head_dim: int = Field(16, ge=16, le=256, description="Features in each head.")
    sharing: int = Field(1, ge=1, description="Query heads for each key and value head.")
    score_mod: Literal["none", "softcap", "alibi"] = Field("none", description="What is done to each score.")
    mask: Literal["causal", "window", "documents", "none"] = Field("causal", description="The block mask.")

    def workload(self) -> Workload:
        declared = partial(Input, grad=self.target == "backward")
        shared = declared((self.batch, self.heads, self.keys, self.head_dim))
        query = declared((self.batch, self.heads * self.sharing, self.queries, self.head_dim))
        return Workload(
            flex,
            {"query": query, "key": shared, "value": shared},
            {"score_mod": self.score_mod, "mask": self.mask},
            reference=formula,
            outputs=("output",),
            scratch=prod(query.shape[:-1]) * self.keys,
            prepare=flex_present,
        )
