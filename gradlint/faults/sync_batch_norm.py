"""pytorch/pytorch#36382: the SyncBatchNorm backward of torch 1.2 to 1.4."""

from typing import Any

from torch import Tensor

from gradlint.probes.sync_batch_norm import fixed


def _average_of_ranks(sums: Tensor, counts: Tensor) -> Tensor:
    # The kernel divides by n, so S/n becomes (1/W)·Σ(S_k/n_k).
    return (sums / counts[:, None]).mean(0) * counts.sum()


def mean_of_means(**arguments: Any) -> dict[str, Tensor]:
    return fixed(reduce=_average_of_ranks, **arguments)
