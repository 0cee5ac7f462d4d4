"""Holds what a user asked for, and plans the cases that follow from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gradlint.errors import InputError
from gradlint.probes import Probe
from gradlint.probes.registry import installed
from gradlint.results import Case, Cause, Flags, Result, Status
from gradlint.scan.config import values
from gradlint.scan.config.chosen import chosen_cases, chosen_ids
from gradlint.scan.opinfo.messages import Ops
from gradlint.scan.plan import plan, reseeded

# Keeps a report under the size that gradlint opens.
MAX_CASES = 200_000


@dataclass(frozen=True)
class ProbeSettings:
    """The settings under one probe's name."""

    # Values for params, "target" and "dtype".
    sweeps: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    axes: tuple[str, ...] | None = None


def probe_name(text: str) -> str:
    """Returns the installed probe that `text` names. One that failed to load counts, and gives an `error` result."""
    name = values.plain(text)
    broken = [entry for entry in installed().broken if values.plain(entry) == name]
    return broken[0] if broken and name not in installed().probes else installed().find(text).name


def every_probe() -> dict[str, ProbeSettings]:
    return dict.fromkeys([*installed().probes, *installed().broken], ProbeSettings())


@dataclass(frozen=True)
class Config:
    probes: Mapping[str, ProbeSettings] = field(default_factory=every_probe)
    seed: int = 0
    seeds: int = 1
    device: str | None = None
    timeout: float | None = None
    dtype: tuple[str, ...] | None = None
    axes: tuple[str, ...] = ()
    # Of the cases that the eager axes make, "chosen" keeps those that catch the most for their time.
    cases: Literal["all", "chosen"] = "all"
    flags: Flags = field(default_factory=Flags)
    fault: str | None = None
    # The ops of PyTorch's OpInfo database that run in place of probes.
    ops: Ops | None = None
    # The file that it came from, for messages.
    origin: str = ""

    def overridden(self, **options: Any) -> Config:
        """Returns this config with command-line options in place of its own settings, including those of each probe."""
        probes = {
            name: ProbeSettings(
                {key: sweep for key, sweep in entry.sweeps.items() if key != "dtype" or key not in options},
                None if "axes" in options else entry.axes,
            )
            for name, entry in self.probes.items()
        }
        return replace(self, probes=probes, cases="all" if "axes" in options else self.cases, **options)

    def narrowed(self, select: Sequence[str], ignore: Sequence[str]) -> Config:
        """Returns this config with only the selected probes. One that it does not list runs at its defaults."""
        probes = {name: self.probes.get(name, ProbeSettings()) for name in select or self.probes if name not in ignore}
        if not probes:
            raise InputError("--ignore leaves no probe to run")
        return replace(self, probes=probes)

    def validate(self) -> None:
        """Raises InputError for a value that its probe refuses. This is quick, since it leaves the axes out."""
        chosen = {name: replace(entry, axes=()) for name, entry in self.probes.items() if entry.sweeps}
        replace(self, probes=chosen).planned()

    def _cases_of(self, probe: type[Probe], entry: ProbeSettings, dtypes: Sequence[str]) -> list[Case]:
        sweeps, seeds = {**entry.sweeps, "dtype": dtypes}, range(self.seed, self.seed + self.seeds)
        # The choice says nothing of params or axes that the user sets for a probe, nor of another package's probes.
        has_own_cases = entry.axes is not None or sweeps.keys() - {"dtype", "target"}
        if self.cases == "chosen" and not has_own_cases and probe.name in chosen_ids():
            cases = chosen_cases(probe, sweeps, self.seed, self.fault)
            return cases + reseeded(cases, seeds[1:])
        return plan(probe, sweeps, axes=self.axes if entry.axes is None else entry.axes, seeds=seeds, fault=self.fault)

    def planned(self) -> tuple[list[Case], list[Result]]:
        """Returns the cases to run, and a result for each probe that has none."""
        cases: list[Case] = []
        unplanned = [
            _unplanned(name, "error", f"It could not be loaded: {reason}")
            for name, reason in installed().broken.items()
            if name in self.probes
        ]
        for name, entry in self.probes.items():
            if (probe := installed().probes.get(name)) is None:
                continue
            dtypes = entry.sweeps.get("dtype") or [d for d in self.dtype or probe.dtypes if d in probe.dtypes]
            if not dtypes:
                unplanned.append(_unplanned(name, "skip", f"It runs only in {', '.join(probe.dtypes)}."))
                continue
            try:
                with values.at(self.origin if entry.sweeps else ""):
                    cases += self._cases_of(probe, entry, dtypes)
            except Exception as error:
                if isinstance(error, InputError) and entry.sweeps:
                    raise
                reason = f"Its cases could not be made: {type(error).__name__}: {error}"
                unplanned.append(_unplanned(name, "error", reason))
            if len(cases) > MAX_CASES:
                raise InputError(f"the run has more than {MAX_CASES:,} cases; split it by seed or by probe")
        return cases, unplanned


def _unplanned(name: str, status: Status, message: str) -> Result:
    cause = Cause.BROKEN_PROBE if status == "error" else None
    return Result(id=name, probe=name, dtype="", status=status, cause=cause, message=message)


def setting(key: str, texts: Sequence[str]) -> Any:
    """Reads the value of a top-level key, or of the option of the same name."""
    if key in ("dtype", "axes"):
        return values.dtypes(texts) if key == "dtype" else values.axes(texts)
    if len(texts) != 1:
        hint = "; `seed` is the first seed and `seeds` is how many to run" if key.startswith("seed") else ""
        raise InputError(f"expected one value, not a list{hint}")
    if key in ("seed", "seeds"):
        return values.whole(texts[0], *((0, values.MAX_SEED) if key == "seed" else (1, values.MAX_SEEDS)))
    if key == "cases":
        return values.choice("value", texts[0], ("all", "chosen"))
    return values.seconds(texts[0]) if key == "timeout" else values.device(texts[0])
