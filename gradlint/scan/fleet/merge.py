"""Makes one report of many ranks' results, as they arrive."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gradlint.errors import InputError
from gradlint.report.display import Report
from gradlint.report.fleet import spans
from gradlint.report.summary import distinct
from gradlint.report.trace.merge import merged_traces
from gradlint.results import Coverage, Member, Result

# Up to this many results, a report keeps every one. Beyond it, ranks that agree on a case share one result.
MOST_KEPT = 20_000


def folds(ranks: int, cases: int) -> bool:
    return ranks * cases > MOST_KEPT


def encode(result: Result, brief: bool = False) -> bytes:
    """Returns two lines of JSON: the outcome, which is equal on ranks that agree, and the result.

    A `brief` pass leaves out its figures, for a rank whose result will most likely be folded into another's.
    """
    outcome = json.dumps([result.id, result.seed, result.status, result.cause])
    figures = {"gradients", "outputs"} if brief and result.status == "pass" else None
    return f"{outcome}\n{result.model_dump_json(exclude_defaults=True, exclude=figures)}\n".encode()


def merged_coverage(parts: Sequence[Coverage]) -> Coverage | None:
    """Adds up the counts of several processes. Their steps run side by side, so those of the longest run are given."""
    if not parts:
        return None
    longest = max(parts, key=lambda part: (part.steps, part.checked_steps))
    counts = {name for name, value in longest if isinstance(value, int)} - {"steps", "checked_steps"}
    totals = {name: sum(getattr(part, name) or 0 for part in parts) for name in counts}
    # Ranks hold replicas or shards of one model, so its weights are given as the least covered of them saw it.
    least = min(parts, key=lambda part: part.judged_weights / part.weights if part.weights else 2)
    totals |= {"weights": least.weights, "judged_weights": least.judged_weights}
    names = tuple(distinct(name for part in parts for name in part.not_judged))
    return longest.model_copy(update={**totals, "not_judged": names})


@dataclass(slots=True)
class _StoredResult:
    rank: int
    line: bytes
    # Bit r is set where rank r has this outcome too.
    mask: int = 0


class Merger:
    """Collects encoded results.

    With `fold`, it keeps one result for each outcome, and a bit for each rank that has it.
    """

    def __init__(self, size: int, fold: bool) -> None:
        self.members = [Member(rank=rank) for rank in range(size)]
        self.coverages: list[Coverage] = []
        # This has the text of each rank's trace, as far as it has arrived.
        self.traces = [""] * size
        self._fold = fold
        self._kept: list[_StoredResult] = []
        self._folded: dict[bytes, _StoredResult] = {}

    def add(self, rank: int, encoded: bytes) -> None:
        lines, bit = encoded.split(b"\n"), 1 << rank
        if not self._fold:
            self._kept.extend(_StoredResult(rank, line) for line in lines[1::2])
            return
        for outcome, line in zip(lines[::2], lines[1::2], strict=False):
            entry = self._folded.get(outcome)
            if entry is None:
                entry = self._folded[outcome] = _StoredResult(rank, line)
            elif rank < entry.rank:
                entry.rank, entry.line = rank, line
            entry.mask |= bit

    def _results(self) -> Iterable[Result]:
        for entry in sorted([*self._kept, *self._folded.values()], key=lambda entry: entry.rank):
            peers = spans(entry.mask & ~(1 << entry.rank))
            origin = {"rank": entry.rank, "host": self.members[entry.rank].host, "peers": peers}
            yield Result.model_validate_json(entry.line).model_copy(update=origin)

    def report(self) -> Report:
        """Returns the merged report, with the most common environment. Raises InputError if no rank could start."""
        results = tuple(self._results())
        environments = [member.environment for member in self.members if member.environment]
        if not environments:
            raise InputError(results[0].message if results else "no rank started a worker")
        kinds = [repr(e.model_copy(update={"device": e.device.partition(":")[0]})) for e in environments]
        common = environments[kinds.index(Counter(kinds).most_common(1)[0][0])]
        partial = not all(member.finished for member in self.members)
        fleet, coverage = tuple(self.members), merged_coverage(self.coverages)
        trace = merged_traces([text for text, member in zip(self.traces, fleet, strict=True) if member.finished])
        return Report(environment=common, results=results, fleet=fleet, partial=partial, coverage=coverage, trace=trace)
