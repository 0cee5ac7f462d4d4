import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from gradlint.report import store

# `train` takes a few steps through a Function whose backward is wrong by the given factor.
TRAINING = """
import torch

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x / 2
    @staticmethod
    def backward(ctx, grad):
        return grad / 2 * ctx.factor, None

def train(factor=1.0, steps=2, model=None):
    torch.manual_seed(0)
    model = model or torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        Scale.apply(model(torch.randn(8, 4)), factor).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model
"""


class Finished(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def report(self):
        (path,) = store.saved()
        return store.load(path)

    @property
    def findings(self):
        return {(result.rank, result.op) for result in self.report.findings}


@pytest.fixture
def script(_scratch):
    """Writes a script beside `training.py`, and returns the command that audits it."""

    def script(source, *options, name="main.py"):
        Path("training.py").write_text(TRAINING)
        Path(name).write_text(source)
        return [sys.executable, "-m", "gradlint", "run", *options, name]

    return script


@pytest.fixture
def run(script):
    def run(source, *options, name="main.py"):
        done = subprocess.run(script(source, *options, name=name), capture_output=True, text=True, timeout=300)
        return Finished(done.returncode, done.stdout, done.stderr)

    return run
