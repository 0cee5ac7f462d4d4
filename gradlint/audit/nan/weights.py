"""The weights that a program trains: which of them are measured on every step, and whether a NaN has spoiled any."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.capture.tensors import local_shard, parameters_of
from gradlint.audit.nan.readings import Readings, is_measurable, peaks, read, spread
from gradlint.call.source_location import Locator

# Biases and norms' gains are in every layer, and a NaN spreads to every earlier layer. So the small gradients show that
# there is one and where it began, for a tiny part of the cost of reading them all.
SAMPLED_PARAMS, SAMPLED_ELEMENTS = 128, 1 << 16


def sample_of(weights: Iterable[Tensor]) -> list[Tensor]:
    trained = [weight for weight in weights if weight.grad is not None and is_measurable(local_shard(weight.grad))]
    small = [weight for weight in trained if weight.numel() <= SAMPLED_ELEMENTS]
    return spread(small, SAMPLED_PARAMS) or sorted(trained, key=Tensor.numel)[:1]


def _values(tensor: Tensor) -> Tensor:
    tensor = local_shard(tensor).detach()
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def peaks_of(tensors: Iterable[tuple[Tensor, Tensor | None]]) -> Readings[Tensor]:
    """Takes pairs of a weight and a tensor of any kind, and measures the largest magnitude of each tensor."""
    pairs = [(weight, _values(tensor)) for weight, tensor in tensors if tensor is not None]
    pairs = [pair for pair in pairs if is_measurable(pair[1])]
    return Readings([weight for weight, _ in pairs], peaks([tensor for _, tensor in pairs]))


class TrainedWeights:
    def __init__(self, locator: Locator) -> None:
        self._locator = locator
        # This maps each optimizer that has stepped to its sampled weights.
        self._samples = WeakIdKeyDictionary()

    def sample_for(self, optimizer: Optimizer, afresh: bool) -> list[Tensor]:
        if afresh or not self._samples.get(optimizer):
            self._samples[optimizer] = sample_of(parameters_of(optimizer))
        return self._samples[optimizer]

    def sampled(self) -> list[Tensor]:
        return list({id(weight): weight for sample in self._samples.values() for weight in sample}.values())

    def _all(self) -> list[Tensor]:
        return [weight for optimizer in self._samples for weight in parameters_of(optimizer) if weight.requires_grad]

    def share_of(self, sampled: Sequence[Tensor]) -> float | None:
        """Returns the share of all trained elements that these weights hold."""
        total = sum({id(weight): weight.numel() for weight in self._all()}.values())
        return min(sum(weight.numel() for weight in sampled) / total, 1.0) if total and sampled else None

    def _named(self) -> Iterator[tuple[str, Tensor]]:
        for path, module in self._locator.modules():
            own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
            yield from ((f"{path}.{name}".lstrip("."), tensor) for name, tensor in own)

    def name(self, weight: Tensor) -> str:
        unnamed = f"a weight of shape {list(weight.shape)}"
        return next((name for name, tensor in self._named() if tensor is weight), unnamed)

    def with_id(self, wanted: int) -> Tensor | None:
        weights = (*self._all(), *(tensor for _, tensor in self._named()))
        return next((weight for weight in weights if id(weight) == wanted), None)

    def spoiled(self) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the weights that are not finite now, and the running statistics of norms that are not."""
        statistics = [tensor for name, tensor in self._named() if name.endswith(("running_mean", "running_var"))]
        found = [peaks_of(zip(tensors, tensors, strict=True)) for tensors in (self._all(), statistics)]
        read(found)
        return found[0].not_finite(), found[1].not_finite()
