"""Scaled dot-product attention, on each of its backends."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from gradlint.device.backends import backend_of
from gradlint.dtypes import LARGEST
from gradlint.probes import Input, Probe, Unsupported, Workload, draws, size

if TYPE_CHECKING:
    from torch import Generator, Tensor, device

    from gradlint.call.draws import Shape


def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *, backend: str, **options: Any
) -> Tensor:
    import torch.nn.functional as F
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel(getattr(SDPBackend, backend)):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, **options)


def formula(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
    import torch

    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scores = query @ key.mT * (options["scale"] or query.shape[-1] ** -0.5)
    if options.get("is_causal"):
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is None:
        return scores.softmax(-1) @ value
    scores = scores.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    # A query that may attend to nothing gives zeros, and no gradient.
    empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0) @ value


def mask_of(shape: Shape, generator: Generator, pattern: str, fill: str | None) -> Tensor:
    """Draws a mask that is True where a query may attend. With a `fill`, it is zero there and `fill` elsewhere."""
    import torch

    queries, keys = shape[-2:]
    lag = torch.arange(queries)[:, None] * keys // queries - torch.arange(keys)
    if pattern == "padding":
        keep = torch.arange(keys) <= torch.randint(keys, (*shape[:-1], 1), generator=generator)
    elif pattern == "window":
        keep = (lag >= 0) & (lag <= min(16, keys // 3))
    else:
        keep = (torch.rand(shape, generator=generator) < 0.7) | (lag == 0)
    if pattern == "empty-rows":
        keep[..., 1::4, :] = False
    return keep if fill is None else torch.zeros(shape).masked_fill(~keep, float(fill))


@contextmanager
def backend_present(device: device | str, target: str, grouped: bool) -> Iterator[None]:
    import warnings

    import torch

    kind = torch.device(device).type
    # Other devices ignore the choice of backend, so a pass there would speak for a kernel that never ran.
    if target != "math" and target not in backend_of(kind).attention_kernels:
        raise Unsupported(f"there is no {target} attention on {kind}")
    if grouped and "enable_gqa" not in str(torch.nn.functional.scaled_dot_product_attention.__doc__):
        raise Unsupported("this torch has no enable_gqa")
    try:
        with warnings.catch_warnings():
            # torch warns of each backend that it did not choose.
            warnings.simplefilter("ignore", UserWarning)
            yield
    except RuntimeError as error:
        if "No available kernel" in str(error) or "No viable backend" in str(error):
            raise Unsupported(f"{target} attention does not take these inputs on {kind}") from error
        raise


class Heads(Probe):
    targets = ("flash", "math", "efficient", "cudnn")

    queries: int = size(12, "Length of the query sequence.")
    keys: int = size(14, "Length of the key sequence.")
    head_dim: int = size(8, "Features in each head.", most=256)
    heads: int = size(3, "Key and value heads.", most=256)
    batch: int = size(2, "Samples in the batch.")
    scale: float = Field(0.0, ge=0, description="Factor on the scores, or 0 for the usual 1 / sqrt(head_dim).")

    def attend(self, mask: Input | None = None, sharing: int = 1, **options: bool) -> Workload:
        shared = Input((self.batch, self.heads, self.keys, self.head_dim))
        query = Input((self.batch, self.heads * sharing, self.queries, self.head_dim))
        inputs = {"query": query, "key": shared, "value": shared} | ({"attn_mask": mask} if mask else {})
        backend = "MATH" if self.target == "math" else f"{self.target.upper()}_ATTENTION"
        return Workload(
            attention,
            inputs,
            {"backend": backend, "scale": self.scale or None, **options},
            reference=formula,
            scratch=prod(query.shape[:-1]) * self.keys,
            prepare=partial(backend_present, target=self.target, grouped="enable_gqa" in options),
        )


class Attention(Heads):
    """Attention with no mask, or a causal one.

    Fused backends work on tiles of queries and keys, and rebuild the probabilities in the backward pass.
    """

    name = "attention"
    variants = ({"causal": True}, {"causal": True, "keys": 12, "head_dim": 64}, {"scale": 0.125})

    causal: bool = Field(False, description="Each query attends only to keys at or before it.")

    def workload(self) -> Workload:
        return self.attend(is_causal=self.causal)


class MaskedAttention(Heads):
    """Attention with a mask or a bias.

    Padding leaves rows that are wholly masked, and a sliding window leaves tiles that are. A kernel that works from
    the saved logsumexp goes wrong where that is infinite, or so large that it absorbs the sum.
    """

    name = "masked_attention"
    variants = (
        {"mask": "padding", "fill": "min"},
        {"mask": "window", "fill": "inf", "queries": 640, "keys": 640, "batch": 1, "heads": 1},
        {"mask": "empty-rows"},
        {"mask": "empty-rows", "fill": "inf"},
        {"mask": "empty-rows", "fill": "min"},
        {"mask": "low-bias", "queries": 64, "keys": 64, "batch": 1},
        {"mask": "learned-bias"},
    )

    mask: Literal["random", "padding", "window", "empty-rows", "low-bias", "learned-bias"] = Field(
        "random", description="Which scores are masked, or what is added to them."
    )
    fill: Literal["bool", "inf", "min"] = Field(
        "bool", description="What marks a masked score: False, -inf, or the dtype's least finite value."
    )

    def workload(self) -> Workload:
        scores = (self.queries, self.keys)
        if self.mask == "learned-bias":
            return self.attend(Input((1, self.heads, *scores)))
        if self.mask == "low-bias":
            # exp(-logsumexp) overflows float32 below -88.7.
            return self.attend(Input(scores, partial(draws.normal, mean=-96.0), grad=False))
        # As text, since the repr of an infinite float does not rebuild it.
        fill = {"bool": None, "inf": "-inf", "min": repr(-LARGEST[self.dtype])}[self.fill]
        shape = (self.batch, 1, 1, self.keys) if self.mask == "padding" else scores
        draw = partial(mask_of, pattern=self.mask, fill=fill)
        return self.attend(Input(shape, draw, "bool" if fill is None else None, grad=False))


class GroupedQueryAttention(Heads):
    """Attention in which several query heads share each key and value head.

    The key and value gradients are sums over the heads that share them.
    """

    name = "grouped_query_attention"
    variants = ({"causal": True, "keys": 12}, {"heads": 1, "sharing": 8})

    sharing: int = Field(2, ge=2, description="Query heads for each key and value head.")
    causal: bool = Field(False, description="Each query attends only to keys at or before it.")

    def workload(self) -> Workload:
        return self.attend(sharing=self.sharing, is_causal=self.causal, enable_gqa=True)
