import pytest
import torch

import gradlint
from gradlint.report.parting.reports import compare_traces
from tests.audit.trace.training import train


def _traced(program, **settings):
    """With so little memory the audit judges next to nothing, which saves time and leaves the trace as it is."""
    torch.compiler.reset()
    with gradlint.watch(save=False, memory=0.001, **settings) as watcher:
        program()
    return watcher.report


@pytest.fixture(scope="session")
def traced():
    return _traced


@pytest.fixture(scope="session")
def plain():
    return _traced(train)


@pytest.fixture
def compared():
    def compared(old, new):
        reports = [_traced(run) if callable(run) else run for run in (old, new)]
        return compare_traces(*reports, ("old", "new"))

    return compared
