"""Matches findings with the upstream reports that they resemble. A match never decides a verdict."""

from __future__ import annotations

import re
from functools import cache
from importlib.resources import files

from pydantic import ConfigDict, Field, JsonValue

from gradlint.results import Environment, Kind, KnownIssue, Result


class IssuePattern(KnownIssue):
    model_config = ConfigDict(extra="forbid")

    probes: tuple[str, ...]
    # For each of target, dtype, cause, status, a param or an axis: the values that a finding may have.
    when: dict[str, tuple[JsonValue, ...]] = Field({})
    # A regular expression that a part of its message must match.
    message: str = ""

    def matches(self, result: Result, backend: str) -> bool:
        """Ignores versions, because vendors backport, and a fault that comes back is the same fault."""
        named = result.probe in self.probes or (result.kind is Kind.AUDIT and result.cure in self.probes)
        facts = {**result.params, **result.axes, **result.model_dump(include={"target", "dtype", "cause", "status"})}
        return (
            named
            and (not self.backends or backend in self.backends)
            and re.search(self.message, result.message) is not None
            and all(facts.get(name) in values for name, values in ({"status": ("fail", "warn")} | self.when).items())
        )


@cache
def entries() -> tuple[IssuePattern, ...]:
    import yaml

    return tuple(
        IssuePattern(**entry) for entry in yaml.safe_load((files(__package__) / "known_issues.yaml").read_bytes())
    )


def backend(environment: Environment) -> str:
    """Returns the backend that a report names. For one that names none, it follows from the device and libraries."""
    return environment.backend or ("rocm" if "rocm" in environment.libraries else environment.device.partition(":")[0])


def known_issue(result: Result, environment: Environment) -> KnownIssue | None:
    """Returns the first known issue that matches. A simulated fault matches none."""
    if result.is_finding and not result.fault:
        for entry in entries():
            if entry.matches(result, backend(environment)):
                return KnownIssue(**entry.model_dump(exclude={"probes", "when", "message"}))
    return None
