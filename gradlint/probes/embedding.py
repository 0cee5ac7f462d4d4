"""Embedding and embedding bag."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, model_validator

from gradlint.probes import Input, Probe, Workload, draws, size

if TYPE_CHECKING:
    from torch import Generator, Tensor

# This many values are exact in float16 and in bfloat16: 128 mantissas, 8 exponents and 2 signs.
DISTINCT = 2048


def zipf(shape: tuple[int, ...], generator: Generator, vocabulary: int, used: int) -> Tensor:
    """Draws indices into the last `used` rows. The nth row from the end is 1/n as frequent as the last."""
    import torch

    cumulative = torch.arange(1, used + 1, dtype=torch.float64).reciprocal().cumsum(0)
    ranks = torch.searchsorted(cumulative / cumulative[-1], torch.rand(shape, generator=generator).double())
    return vocabulary - 1 - ranks


def cancelling(shape: tuple[int, ...], generator: Generator) -> Tensor:
    """Draws ten rows near +8,192, then ten near -8,192, and so on. A sum of ten overflows float16; the total fits."""
    import torch

    row = torch.arange(shape[0])[:, None]
    signs = torch.where(row % 20 < 10, 1, -1) * (row < shape[0] - shape[0] % 20)
    return 8192 * signs + 16 * torch.randn(shape, generator=generator)


def untied(shape: tuple[int, ...], generator: Generator) -> Tensor:
    """Draws a table in which no two of any 2,048 consecutive rows tie, since kernels may break a tie either way."""
    import torch

    codes = torch.rand(min(shape[0], DISTINCT), shape[1], generator=generator).argsort(0)
    values = (1 - codes % 2 * 2) * (1 + codes // 2 % 128 / 128) * 0.5 ** (codes // 256)
    return values[torch.arange(shape[0]) % DISTINCT]


def bag_starts(shape: tuple[int, ...], generator: Generator, indices: int) -> Tensor:
    """Draws the offsets of uneven bags, some of which are empty."""
    import torch

    starts = torch.randint(indices + 1, shape, generator=generator).sort().values
    return starts.index_fill(0, torch.tensor(0), 0)


def embedding(weight: Tensor, input: Tensor, **options: Any) -> Tensor:
    import torch.nn.functional as F

    return F.embedding(input, weight, **options)


def looked_up(weight: Tensor, input: Tensor, padding_idx: int | None, scale_grad_by_freq: bool) -> Tensor:
    import torch

    share = torch.ones_like(weight[:, :1])
    if scale_grad_by_freq:
        share = share / input.bincount(minlength=len(weight)).clamp(min=1)[:, None]
    if padding_idx is not None:
        share[padding_idx] = 0
    # This keeps the table's values, and multiplies each row's gradient by its share.
    return (weight.detach() + (weight - weight.detach()) * share)[input]


def fixed_embedding(weight: Tensor, input: Tensor, **options: Any) -> Tensor:
    from gradlint import ops

    return ops.embedding(input, weight, **options)


def embedding_bag(weight: Tensor, input: Tensor, offsets: Tensor, **options: Any) -> Tensor:
    import torch.nn.functional as F

    return F.embedding_bag(input, weight, offsets, **options)


def bagged(
    weight: Tensor, input: Tensor, offsets: Tensor, mode: str, per_sample_weights: Tensor | None = None, **options: Any
) -> Tensor:
    import torch

    rows = looked_up(weight, input, **options)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    bag = torch.searchsorted(offsets, torch.arange(len(input)), right=True) - 1
    if options["padding_idx"] is not None:
        kept = input != options["padding_idx"]
        rows, bag = rows[kept], bag[kept]
    empty = weight.new_zeros(len(offsets), weight.shape[1])
    reduction = "amax" if mode == "max" else mode
    return empty.scatter_reduce(0, bag[:, None].expand_as(rows), rows, reduction, include_self=False)


def fixed_bag(weight: Tensor, input: Tensor, offsets: Tensor, **options: Any) -> Tensor:
    from gradlint import ops

    return ops.embedding_bag(input, weight, offsets, **options)


class Lookup(Probe):
    """Holds the params that both probes have."""

    indices: int = size(96, "Indices that are looked up.")
    vocabulary: int = size(200, "Rows of the table.")
    features: int = size(20, "Features in each row.")
    tokens: Literal["zipf", "hot"] = Field("zipf", description="Indices with Zipf frequencies, or all of one row.")
    gradient: Literal["normal", "ones", "cancelling"] = Field(
        "normal", description="The grad_output. Cancelling is loss-scaled: its partial sums overflow float16."
    )
    padding: bool = Field(False, description="Make the second most frequent row the padding_idx.")
    scale_grad_by_freq: bool = Field(False, description="Divide each row's gradient by its count.")

    def declared_indices(self, used: int) -> Input:
        draw = partial(zipf, vocabulary=self.vocabulary, used=1 if self.tokens == "hot" else used)
        return Input((self.indices,), draw, "int64")

    def shared(self, **options: Any) -> dict[str, Any]:
        """Returns the declarations that both workloads have."""
        ones = partial(draws.normal, mean=1.0, std=0.0)
        draw: dict[str, Any] = {"normal": draws.normal, "ones": ones, "cancelling": cancelling}
        padding_idx = max(self.vocabulary - 2, 0) if self.padding else None
        return {
            "options": {**options, "padding_idx": padding_idx, "scale_grad_by_freq": self.scale_grad_by_freq},
            "grad_output": Input(draw=draw[self.gradient]),
            "derivative": not (self.padding or self.scale_grad_by_freq),
        }


class Embedding(Lookup):
    """Embedding, with repeated tokens, padding and frequency scaling.

    A frequent token's gradient is a long sum, which stalls or overflows if it is kept in half precision. CUDA changes
    algorithm past 3,072 indices.
    """

    name = "embedding"
    cure = "embedding"
    variants = (
        {"indices": 3072},
        {"indices": 3073, "padding": True},
        {"padding": True},
        {"scale_grad_by_freq": True},
        {"indices": 2048, "tokens": "hot"},
        {"indices": 4096, "tokens": "hot", "gradient": "ones"},
        {"indices": 20, "tokens": "hot", "gradient": "cancelling", "dtype": "float16"},
        {"indices": 3080, "tokens": "hot", "gradient": "cancelling", "dtype": "float16"},
    )

    def workload(self) -> Workload:
        table = Input((self.vocabulary, self.features), weight=True)
        inputs = {"weight": table, "input": self.declared_indices(self.vocabulary)}
        scratch = self.indices * self.features
        return Workload(embedding, inputs, reference=looked_up, fixed=fixed_embedding, scratch=scratch, **self.shared())


class EmbeddingBag(Lookup):
    """Embedding bag in its three modes, with uneven and empty bags.

    It has the long sums of an embedding, and its own code for padding, frequency scaling and per-sample weights.
    """

    name = "embedding_bag"
    cure = "embedding_bag"
    variants = (
        {"mode": "mean", "padding": True},
        {"mode": "max", "padding": True},
        {"weighted": True, "padding": True},
        {"scale_grad_by_freq": True},
        {"mode": "mean", "scale_grad_by_freq": True},
        {"indices": 3072, "bags": 512, "mode": "mean"},
        {"indices": 3073, "bags": 512, "mode": "max"},
        {"indices": 4096, "bags": 512, "tokens": "hot", "gradient": "ones"},
    )

    bags: int = size(24, "Bags that the indices are divided among.")
    mode: Literal["sum", "mean", "max"] = Field("sum", description="How a bag is reduced.")
    weighted: bool = Field(False, description="Give per_sample_weights, and judge their gradient too.")

    @model_validator(mode="after")
    def _as_torch_allows(self) -> EmbeddingBag:
        if self.weighted and self.mode != "sum":
            raise ValueError("weighted needs mode=sum")
        if self.scale_grad_by_freq and self.mode == "max":
            raise ValueError("scale_grad_by_freq needs mode=sum or mode=mean")
        return self

    def workload(self) -> Workload:
        largest = self.mode == "max"
        inputs = {
            "weight": Input((self.vocabulary, self.features), untied if largest else draws.normal, weight=True),
            "input": self.declared_indices(min(self.vocabulary, DISTINCT) if largest else self.vocabulary),
            "offsets": Input((self.bags,), partial(bag_starts, indices=self.indices), "int64"),
        }
        if self.weighted:
            inputs["per_sample_weights"] = Input((self.indices,), weight=True)
        scratch = (self.bags + self.indices // 4) * self.features
        shared = self.shared(mode=self.mode)
        return Workload(embedding_bag, inputs, reference=bagged, fixed=fixed_bag, scratch=scratch, **shared)
