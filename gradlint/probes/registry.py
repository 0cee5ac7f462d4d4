"""Finds the installed probes. The built-in ones come through the same entry point as any other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points

from gradlint.errors import InputError, unknown
from gradlint.probes.base import Probe


@dataclass(frozen=True)
class Registry:
    probes: Mapping[str, type[Probe]]
    # Entry points that could not be loaded, with the reason.
    broken: Mapping[str, str]

    def find(self, name: str) -> type[Probe]:
        """Returns the probe called `name`, in any letter case, with hyphens or underscores."""
        plain = name.strip().lower().replace("-", "_")
        if plain in self.probes:
            return self.probes[plain]
        if plain in self.broken:
            raise InputError(f"the probe {name!r} could not be loaded: {self.broken[plain]}")
        raise InputError(unknown("probe", name, self.probes))


def _checked(loaded: object, taken: Mapping[str, type[Probe]]) -> dict[str, type[Probe]]:
    found = {}
    for probe in loaded if isinstance(loaded, list | tuple) else [loaded]:
        if not (isinstance(probe, type) and issubclass(probe, Probe)):
            raise TypeError(f"expected a subclass of gradlint.probes.Probe, or a list of them, not {probe!r}")
        if not (probe.name.isidentifier() and probe.name.islower()):
            raise ValueError(f"a probe's name is lower case with underscores, not {probe.name!r}")
        if probe.name in taken:
            raise ValueError(f"there is already a probe called {probe.name!r}")
        found[probe.name] = probe
    return found


@cache
def installed() -> Registry:
    probes: dict[str, type[Probe]] = {}
    broken = {}
    # The built-in probes load first, so that no other package can take one of their names.
    for entry in sorted(entry_points(group="gradlint.probes"), key=lambda e: not e.value.startswith("gradlint.")):
        try:
            probes |= _checked(entry.load(), probes)
        except (Exception, SystemExit) as error:
            broken[entry.name] = f"{entry.value}: {type(error).__name__}: {error}"
    return Registry(probes, broken)
