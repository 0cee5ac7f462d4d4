"""Tries faults on the cases of one target, and keeps the oracle's verdicts on disk so that none is asked for twice."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy

from benchmarks.planted_faults.effects import Place
from benchmarks.planted_faults.faults import Bound, Fault
from benchmarks.planted_faults.planting import Planting
from benchmarks.planted_faults.survey import Survey
from benchmarks.planted_faults.traits import Traits, traits_of
from gradlint.results import Case


def by_target(cases: Sequence[Case]) -> Iterator[list[Case]]:
    """Yields the cases of each probe and target, the plainest first."""
    ordered = sorted(cases, key=lambda case: (case.probe, case.target, len(case.conditions), case.id))
    for _, alike in groupby(ordered, lambda case: (case.probe, case.target)):
        yield list(alike)


class Trials:
    """`cases` are those that could catch a fault: they can run, and stock torch gives no finding in them."""

    def __init__(self, cases: Sequence[Case], survey: Survey, cache: Path) -> None:
        self.name = f"{cases[0].probe}-{cases[0].target}"
        self._path, self._survey = cache / f"verdicts-{self.name}.pickle", survey
        self._plantings: dict[str, Planting] = {}
        self._traits: dict[str, Traits | None] = {}
        self._verdicts: dict[tuple[object, ...], bool] = {}
        with suppress(FileNotFoundError):
            self._traits, self._verdicts = pickle.loads(self._path.read_bytes())
        for case in cases:
            if case.id not in self._traits:
                self._traits[case.id] = self._observed(case)
        self.cases = [case for case in cases if self._traits[case.id]]
        self.traits = [self._traits[case.id] for case in self.cases]
        self._holds: dict[Bound, numpy.ndarray] = {}

    def _planting(self, case: Case) -> Planting:
        if case.id not in self._plantings:
            stock = self._survey[case.id]
            is_refused = stock.status == "skip" and not stock.tensors
            self._plantings[case.id] = Planting(case, stands_in=is_refused or case.ranks > 1)
        return self._plantings[case.id]

    def _observed(self, case: Case) -> Traits | None:
        if self._survey[case.id].is_finding:
            return None
        try:
            planting = self._planting(case)
        except Exception:  # This CPU refuses the case, and its formula cannot stand in either.
            return None
        traits = traits_of(case, planting.workload, planting.call, planting.run)
        return traits if traits.runs_on_gpu or not planting.stands_in else None

    def _where(self, condition: Bound) -> numpy.ndarray:
        if condition not in self._holds:
            predicate, *arguments = condition
            self._holds[condition] = numpy.array([predicate(traits, *arguments) for traits in self.traits], bool)
        return self._holds[condition]

    def fires(self, fault: Fault) -> numpy.ndarray:
        """Returns for each case whether it meets the fault's trigger, and has the tensor that the fault spoils."""
        return numpy.logical_and.reduce([self._where(each) for each in ((_gives, fault.result), *fault.trigger)])

    def _key(self, index: int, fault: Fault) -> tuple[object, ...]:
        effect, *arguments = fault.effect
        return self.cases[index].id, *fault.result, effect.__name__, *arguments

    def known_verdict(self, index: int, fault: Fault) -> bool | None:
        return self._verdicts.get(self._key(index, fault))

    def catches(self, index: int, fault: Fault) -> bool:
        """Whether the case at `index`, in which the fault fires, becomes a finding."""
        key = self._key(index, fault)
        if key not in self._verdicts:
            planting, (effect, *arguments) = self._planting(self.cases[index]), fault.effect
            place = Place(planting, *fault.result)
            self._verdicts[key] = planting.catches(*fault.result, effect(place.sound, place, *arguments))
        return self._verdicts[key]

    def save(self) -> None:
        partial = self._path.with_suffix(".partial")
        partial.write_bytes(pickle.dumps((self._traits, self._verdicts)))
        partial.replace(self._path)


def _gives(case: Traits, result: tuple[str, str]) -> bool:
    return result in case.results
