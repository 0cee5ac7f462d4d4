"""Matches findings with the upstream reports that they resemble. A match never decides a verdict."""

from __future__ import annotations

from functools import cache
from importlib.resources import files

from gradlint.report.patterns import Pattern
from gradlint.results import Environment, Kind, KnownIssue, Result


class IssuePattern(Pattern, KnownIssue):
    def matches(self, result: Result, backend: str) -> bool:
        """Ignores versions, because vendors backport, and a fault that comes back is the same fault."""
        named = result.probe in self.probes or (result.kind is Kind.AUDIT and result.cure in self.probes)
        return named and (not self.backends or backend in self.backends) and self.describes(result)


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
                return KnownIssue(**entry.model_dump(include=set(KnownIssue.model_fields)))
    return None
