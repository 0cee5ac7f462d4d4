"""Each front end works on the device."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import gradlint
from gradlint.cli import main
from gradlint.faults import FAULTS
from gradlint.report import store
from tests.oracle.planting import spoiled
from tests.stand_in.on_device.common import DEVICE, PROFILE, drawn, gradients

TRAINING = """
import torch

torch.manual_seed(0)
table = torch.nn.Embedding(4, 8, device="standin", dtype=torch.bfloat16)
head = torch.nn.Linear(8, 8, device="standin")
optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
for step in range(2):
    tokens = torch.zeros(4096, dtype=torch.int64, device="standin")
    torch.nn.functional.dropout(head(table(tokens).float()), 0.1).square().mean().backward()
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_selftest_catches_every_fault(capsys):
    status = main(["selftest"])
    printed = " ".join(capsys.readouterr().out.split())
    # One fault is in SyncBatchNorm, and an Apple GPU has no collectives.
    caught = len(FAULTS) - (PROFILE == "apple")
    assert status == 0 and "on standin:0" in printed and f"{caught} of {len(FAULTS)} faults caught" in printed, printed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_check_passes_a_sound_function_and_fails_a_wrong_gradient(dtype):
    input, weight = (drawn(16, 24, dtype=dtype, seed=seed).to(DEVICE).requires_grad_() for seed in range(2))
    too_large = spoiled(lambda gradient: gradient * 1.1)
    sound = gradlint.check(lambda input, weight: F.dropout(F.linear(input, weight)), input, weight)
    assert [result.status for result in sound.results] == ["pass"], str(sound)
    (faulty,) = gradlint.check(lambda input, weight: F.linear(input, too_large(weight)), input, weight).results
    assert [gradient.status for gradient in faulty.gradients] == ["pass", "fail"]


def test_run_finds_a_stalled_sum_and_its_reproducer_shows_it(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    finished = python("-m", "gradlint", "run", "train.py")
    report = store.load(store.saved()[-1])
    assert report.environment.device == "standin:0"
    findings = [result for result in report.results if result.is_finding]
    assert [(result.op, result.cure) for result in findings] == [("embedding", "embedding")], finished.stdout
    assert "linear" in {result.op for result in report.results if result.status == "pass"}

    assert main(["repro", findings[0].id, "--no-shrink", "--output", "repro.py"]) == 0
    assert "standin" in (tmp_path / "repro.py").read_text()


def test_patch_cures_a_stalled_sum():
    tokens = torch.zeros(4096, dtype=torch.int64, device=DEVICE)
    ones = torch.ones(4096, 1, dtype=torch.bfloat16, device=DEVICE)

    def gradient():
        return gradients(lambda table: F.embedding(tokens, table), [ones[:1]], ones)[1].item()

    with gradlint.patch("embedding"):
        assert gradient() == 4096
    assert gradient() == 256
