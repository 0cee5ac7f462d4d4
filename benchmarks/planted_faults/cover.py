"""Ranks the cases of one target by a weighted greedy set cover: next comes the one that catches most for its cost."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import numpy

from benchmarks.planted_faults.faults import Fault
from benchmarks.planted_faults.trials import Trials


def ranked(
    trials: Trials, weights: Mapping[Fault, float], costs: Mapping[str, float], kept: Collection[str], least: float
) -> Iterator[tuple[str, float]]:
    """Yields the id of each case to add to those `kept`, with the weight that it newly catches for each second.

    It stops where that falls under `least`. A case is taken to catch every fault that fires in it until it comes out
    on top, and only then is the oracle asked.
    """
    faults = list(weights)
    weight = numpy.array(list(weights.values()))
    # One row for each case, and one column for each fault that is not caught yet.
    may_catch = numpy.array([trials.fires(fault) for fault in faults]).T.copy()
    gains = may_catch @ weight
    seconds = numpy.array([costs[case.id] for case in trials.cases])
    is_tried = numpy.zeros(len(trials.cases), bool)

    def try_case(index: int) -> None:
        for column in numpy.flatnonzero(may_catch[index]):
            may_catch[index, column] = trials.catches(index, faults[column])
        gains[index], is_tried[index] = may_catch[index] @ weight, True

    def take(index: int) -> None:
        caught = numpy.flatnonzero(may_catch[index])
        gains[:] -= may_catch[:, caught] @ weight[caught]
        may_catch[:, caught] = False

    for index in numpy.argsort(seconds):
        if trials.cases[index].id in kept:
            try_case(index)
            take(index)
    while True:
        index = int(numpy.argmax(gains / seconds))
        worth = float(gains[index] / seconds[index])
        if worth < least:
            return
        if is_tried[index]:
            yield trials.cases[index].id, worth
            take(index)
        else:
            try_case(index)
