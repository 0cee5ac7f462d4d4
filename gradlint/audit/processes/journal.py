"""Each process that trains keeps one file in the run's folder, which says how far it got and holds its report."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil

from gradlint import files
from gradlint.audit.processes.bootstrap import own_command
from gradlint.errors import InputError
from gradlint.report import wording
from gradlint.report.display import Report
from gradlint.results import Record

# A process that is "checking" has stopped training, and runs the checks that still waited.
State = Literal["training", "checking", "done", "unfollowed"]


class Entry(Record):
    # The id of a process that a shell started is not known.
    pid: int | None
    command: str
    state: State
    # This is its rank in torch.distributed, if it has one.
    rank: int | None = None
    # There are several if the program has `watch` blocks of its own.
    reports: tuple[Report, ...] = ()
    # This says why a process is "unfollowed".
    reason: str = ""

    @property
    def is_awaited(self) -> bool:
        """Whether the process has yet to save its report, and still can."""
        try:
            return self.state in ("training", "checking") and psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


def own_rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None


def own_entry(state: State, reports: tuple[Report, ...], rank: int | None) -> Entry:
    command = wording.printable(" ".join(own_command()))
    return Entry(pid=os.getpid(), command=command, state=state, rank=rank, reports=reports)


def write(path: Path, entry: Entry) -> None:
    """A write that fails leaves the earlier entry, by which the process counts as lost."""
    with suppress(InputError):
        files.write(path, entry.model_dump_json())


def read(folder: str) -> list[Entry]:
    """Returns the entries in the order in which their processes began to train."""
    return [Entry.model_validate_json(path.read_bytes()) for path in sorted(Path(folder).glob("[0-9]*.json"))]
