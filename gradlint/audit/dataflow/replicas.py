"""Finds the weights of which other ranks hold a replica, and compares what two ranks have measured of them."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradlint.audit.dataflow.weights import Weight, Weights, live_instances
from gradlint.call.source_location import Line
from gradlint.results import Record

# A prime number of sums, so that none of them follows a column of a matrix.
_SUMS = 7
# Devices that are not alike may round a sum differently, by up to this share.
_ROUNDING = 1e-5

Digest = list[float]


def ddp_groups(weights: Weights) -> dict[Weight, list[int]]:
    """Returns each weight of a DistributedDataParallel with the ranks that average it: none, if it is ignored."""
    found = {}
    for wrapper in live_instances(DistributedDataParallel):
        if hasattr(wrapper, "reducer"):
            ranks = dist.get_process_group_ranks(wrapper.process_group)
            for name, param in wrapper.module.named_parameters():
                if param.requires_grad:
                    found[weights.of(param)] = [] if name in wrapper.parameters_to_ignore else ranks
    return found


def model_averagers() -> list[Any]:
    """Returns the objects by which torch's own local SGD averages weights. A program that has one has imported them."""
    averagers = sys.modules.get("torch.distributed.algorithms.model_averaging.averagers")
    return live_instances(averagers.ModelAverager) if averagers else []


def digest(values: Tensor) -> Tensor:
    """Returns a few sums that hold each element once. Two digests are about as far apart as their tensors are."""
    flat, width = values.reshape(-1), _SUMS * 512
    whole = len(flat) // width * width
    sums = flat[:whole].view(-1, width).sum(0, dtype=torch.float32)
    sums[: len(flat) - whole] += flat[whole:]
    return sums.view(-1, _SUMS).sum(0)


def differ(first: Digest, second: Digest) -> bool:
    return math.dist(first, second) > _ROUNDING * math.hypot(*first)


class GradientNorms(Record):
    """One rank's gradients on one step. Each list has an entry for each weight."""

    after_backward: list[float]
    at_step: list[float]
    backward_line: Line
    step_line: Line
    changed_at: Line | None


class RankWeights(Record):
    """What one rank has measured. Each list has an entry for each weight, and each dict one for each step."""

    elements: list[int]
    # These are the ranks of a weight's DDP, or None if it has none.
    groups: list[list[int] | None]
    first: list[Digest | None]
    digests: dict[int, list[Digest | None]]
    gradients: dict[int, GradientNorms]
    # This is the norm of one small weight, on every recent step.
    sentinel: dict[int, float]

    def has_gradient_of(self, other: RankWeights, index: int, at_step: bool) -> bool:
        """Returns whether a weight had a gradient, and the same on both ranks: at the step, or else after backward."""

        def norm(norms: GradientNorms) -> list[float]:
            return (norms.at_step if at_step else norms.after_backward)[index : index + 1]

        steps = self.gradients.keys() & other.gradients.keys()
        norms = [(norm(self.gradients[step]), norm(other.gradients[step])) for step in steps]
        pairs = [(ours, theirs) for ours, theirs in norms if ours and theirs]
        return any(any(ours) for ours, _ in pairs) and not any(differ(*pair) for pair in pairs)

    def comes_back_to(self, other: RankWeights) -> bool:
        """Returns whether two ranks were equal again after they had differed, which only averaging brings about."""
        have_differed = False
        for step in sorted(self.sentinel.keys() & other.sentinel.keys()):
            ours, theirs = self.sentinel[step], other.sentinel[step]
            if have_differed and ours == theirs:
                return True
            have_differed |= differ([ours], [theirs])
        return False
