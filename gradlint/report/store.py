"""Saved runs: one file each under .gradlint/ in the working folder."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from gradlint import files
from gradlint.errors import InputError
from gradlint.report import json
from gradlint.results import Report

FOLDER = Path(".gradlint")
KEEP_RUNS = 20
# A default scan is about 20 MB.
KEEP_BYTES = 256 << 20
MAX_BYTES = 512 << 20
_ABANDONED_AFTER_SECONDS = 3600


def load(path: Path) -> Report:
    return json.parse(files.read(path, MAX_BYTES), str(path))


def saved() -> list[Path]:
    """The saved runs, newest first."""
    return sorted(FOLDER.glob("run-*.json"), reverse=True)


def save(report: Report) -> Path:
    """Raises InputError where the disk refuses. Each run has its own file, so runs at the same time need no lock."""
    try:
        FOLDER.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"{FOLDER}: cannot create it: {error.strerror}") from None
    files.write(FOLDER / ".gitignore", "*\n")
    path = FOLDER / f"run-{datetime.now(timezone.utc):%Y%m%dT%H%M%S.%f}-{os.getpid()}.json"
    files.write(path, report.model_dump_json())
    _prune(path)
    return path


def _prune(newest: Path) -> None:
    # Another run may be pruning too.
    total = 0
    for count, path in enumerate([newest, *(path for path in saved() if path != newest)]):
        with suppress(OSError):
            total += path.stat().st_size
            if count and (count >= KEEP_RUNS or total > KEEP_BYTES):
                path.unlink()
    for path in FOLDER.glob(f".*{files.PARTIAL_SUFFIX}"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                path.unlink()
