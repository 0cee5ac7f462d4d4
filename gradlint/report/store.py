"""Saves each run as a file under .gradlint/ in the working folder, and reads reports back as untrusted input."""

from __future__ import annotations

import json
import math
import os
import time
from contextlib import suppress
from datetime import datetime, timezone
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, from_json

from gradlint import files
from gradlint.errors import InputError
from gradlint.report import cures
from gradlint.report.display import Report

VERSION: int = Report.model_fields["schema_version"].default
FOLDER = Path(".gradlint")
KEEP_RUNS = 20
# A default scan is about 20 MB.
KEEP_BYTES = 256 << 20
MAX_BYTES = 512 << 20
_LONGEST_KEY = 80
_ABANDONED_AFTER_SECONDS = 3600
# On Windows the clock moves in steps of 16 ms, so the time alone does not tell two saves apart.
_save_numbers = count()


def parse(content: bytes, name: str) -> Report:
    try:
        # A shell's `>` on Windows writes UTF-16, which json.detect_encoding knows.
        data = from_json(content.decode(json.detect_encoding(content)), allow_inf_nan=False)
    except ValueError as error:
        cut_short = content.strip() and str(error).startswith("EOF")
        problem = "the report is truncated" if cut_short else "not a gradlint report: it is not JSON"
        raise InputError(f"{name}: {problem} ({error})") from None
    version = data.get("schema_version") if isinstance(data, dict) else None
    if type(version) is not int:
        raise InputError(f"{name}: not a gradlint report: it has no schema_version number")
    if version > VERSION:
        raise InputError(f"{name}: its schema_version is {version}, newer than {VERSION}; upgrade gradlint to read it")
    try:
        report = Report.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        field = ".".join(str(part)[:_LONGEST_KEY] for part in first["loc"])
        raise InputError(f"{name}: not a gradlint report: {field}: {first['msg']}") from None
    # JSON can still spell these, as 1e999 or "NaN". A NaN in a baseline would compare as no worse than anything.
    figures = (value for result in report.results for tensor in result.tensors for value in vars(tensor).values())
    if not all(math.isfinite(figure) for figure in figures if isinstance(figure, float)):
        raise InputError(f"{name}: not a gradlint report: a tensor has a figure that is not finite")
    return report


def load(path: Path) -> Report:
    return parse(files.read(path, MAX_BYTES), str(path))


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {_escaped(name): _escaped(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_escaped(item) for item in value]
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def encodable(report: Report) -> Report:
    """Escapes what JSON cannot hold: the surrogates that stand for the bytes of a file name that is not UTF-8."""
    try:
        report.model_dump_json()
    except PydanticSerializationError:
        return Report.model_validate(_escaped(report.model_dump()))
    return report


def saved() -> list[Path]:
    """Returns the saved runs, newest first."""
    return sorted(FOLDER.glob("run-*.json"), reverse=True)


def save(report: Report) -> Path:
    """Raises InputError where the disk refuses. Each run has its own file, so runs at the same time need no lock."""
    try:
        FOLDER.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"{FOLDER}: cannot create it: {error.strerror}") from None
    # Windows refuses to replace a file that another run is replacing too. A disk that refuses all shows below.
    with suppress(InputError):
        files.write(FOLDER / ".gitignore", "*\n")
    path = FOLDER / f"run-{datetime.now(timezone.utc):%Y%m%dT%H%M%S.%f}-{os.getpid()}-{next(_save_numbers):04}.json"
    files.write(path, report.model_dump_json())
    cures.save(FOLDER, report.environment.torch, report.results)
    _prune(path)
    return path


def _prune(newest: Path) -> None:
    # Another run may be pruning too.
    total = 0
    for place, path in enumerate([newest, *(path for path in saved() if path != newest)]):
        with suppress(OSError):
            total += path.stat().st_size
            if place and (place >= KEEP_RUNS or total > KEEP_BYTES):
                path.unlink()
    for path in FOLDER.glob(f".*{files.PARTIAL_SUFFIX}"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                path.unlink()
