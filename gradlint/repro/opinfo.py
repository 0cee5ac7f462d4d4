"""Declares a sample of OpInfo for a reproducer, with its values written out."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from gradlint.call.workload import Input, Workload
from gradlint.repro.source import Written, function
from gradlint.results import Case
from gradlint.scan.opinfo.messages import PrintSample

if TYPE_CHECKING:
    from torch import Generator, Tensor


def written_out(shape: tuple[int, ...], generator: Generator, values: str) -> Tensor:
    import torch

    return torch.tensor([float(value) for value in values.split()], dtype=torch.float64).view(shape)


def printed_workload(case: Case) -> Workload:
    """Asks a worker for the sample of the installed torch. Raises InputError if that has none."""
    from gradlint.scan.runner import Runner

    with Runner("cpu") as runner:
        printed = runner.pool.ask(PrintSample(case=case)).printed
    assert printed
    inputs = {
        name: Input(
            t.shape, partial(written_out, values=t.values), t.dtype, t.grad, on_host=t.on_host, strides=t.strides
        )
        for name, t in printed.tensors.items()
    }
    fn = Written("call", function("call(**inputs)", *printed.call))
    wide = Written("call_in_float64", function("call_in_float64(**inputs)", *printed.wide_call))
    return Workload(fn, inputs, reference=None if printed.call == printed.wide_call else wide)  # type: ignore[arg-type]
