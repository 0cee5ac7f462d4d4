"""Describes a set of findings by their probe and their conditions, for the data files that list known ones."""

from __future__ import annotations

import re
from math import inf
from typing import Any

from pydantic import ConfigDict, Field, JsonValue

from gradlint.results import OPINFO, Record, Result


class Range(Record):
    model_config = ConfigDict(extra="forbid")

    least: float = -inf
    most: float = inf


# For each of target, dtype, cause, status, a param or an axis: the values that a finding may have.
Conditions = dict[str, tuple[JsonValue, ...] | Range]


def _hold(conditions: Conditions, facts: dict[str, Any]) -> bool:
    def allows(allowed: tuple[JsonValue, ...] | Range, fact: Any) -> bool:
        if isinstance(allowed, Range):
            return isinstance(fact, int | float) and allowed.least <= fact <= allowed.most
        return fact in allowed

    return all(allows(allowed, facts.get(name)) for name, allowed in conditions.items())


class Pattern(Record):
    model_config = ConfigDict(extra="forbid")

    probes: tuple[str, ...]
    # All of these hold. Unless they name a status, it is `fail` or `warn`.
    when: Conditions = Field({})
    # So does one of these, if there are any.
    either: tuple[Conditions, ...] = ()
    # A regular expression that a part of the finding's message must match.
    message: str = ""

    def describes(self, result: Result) -> bool:
        """Returns whether a finding meets the conditions, whatever its probe."""
        facts = {**result.params, **result.axes, **result.model_dump(include={"target", "dtype", "cause", "status"})}
        # An op of OpInfo may have the name of a probe, so a pattern is about it only if it names that target.
        if result.target == OPINFO and "target" not in self.when:
            return False
        return (
            _hold({"status": ("fail", "warn"), **self.when}, facts)
            and (not self.either or any(_hold(conditions, facts) for conditions in self.either))
            and re.search(self.message, result.message) is not None
        )
