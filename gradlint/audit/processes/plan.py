"""What every process of one `gradlint run` is told."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, fields
from typing import Any

from gradlint.audit.settings import Settings


@dataclass(frozen=True)
class Plan:
    # The processes keep their journal in this folder, until the run is reported.
    folder: str
    main_pid: int
    # Under `--fix`, this is the folder of saved runs whose cures apply too.
    fix: str | None
    # These are the arguments of `Settings`. A child builds it only if it trains.
    options: dict[str, Any]
    # The script has replaced itself, and goes on as the main process's only child.
    replaced: bool = False

    @property
    def settings(self) -> Settings:
        options: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in self.options.items()}
        return Settings(**options)

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=os.fspath)

    @classmethod
    def from_json(cls, text: str) -> Plan:
        return cls(**json.loads(text))


def options_of(settings: Settings) -> dict[str, Any]:
    """Returns the settings that can pass to another process. Formulas pass only as the name of their file."""
    names = [field.name for field in fields(settings) if field.init and field.name != "references"]
    return {name: getattr(settings, name) for name in names}
