"""What the command asks a worker about OpInfo, and the answers."""

from __future__ import annotations

from gradlint.results import Case, Record, Result


class Ops(Record):
    """Names ops as the user typed them. With nothing in `select`, all are meant."""

    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()


class ListCases(Record):
    ops: Ops
    dtypes: tuple[str, ...]
    axes: tuple[str, ...]
    seed: int


class PrintSample(Record):
    case: Case


class PrintedTensor(Record):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    grad: bool
    on_host: bool
    # Its elements, with spaces between them.
    values: str


class PrintedSample(Record):
    """A sample as source. It comes from the installed torch, and no text of a report is in it."""

    # The bodies of two functions of `**inputs`: the call, and the call in float64.
    call: tuple[str, ...]
    wide_call: tuple[str, ...]
    tensors: dict[str, PrintedTensor]


class Answer(Record):
    cases: tuple[Case, ...] = ()
    # A result for each op that has no case.
    unplanned: tuple[Result, ...] = ()
    printed: PrintedSample | None = None
    # Why there is no answer.
    refusal: str | None = None
