"""Each front end works on the device."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import gradlint
from benchmarks.audit_spoiling import Spoiling
from gradlint.cli import main
from gradlint.device.float64 import has_sound_float64
from gradlint.faults import FAULTS
from gradlint.report import store
from gradlint.report.parting.reports import compare_traces
from tests.audit.trace.training import train
from tests.oracle.planting import spoiled
from tests.stand_in.on_device.common import DEVICE, PROFILE, drawn, gradients, only_on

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
    optimizer.zero_grad()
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


def test_opinfo_samples_run_on_the_device_in_every_dtype():
    pytest.importorskip("expecttest")
    assert main(["scan", "--profile", "ops", "--select", "sin,tensor_split,linalg.det", "--axes", "none"]) == 0
    report = store.load(next(iter(store.saved())))
    passed = {(result.probe, result.dtype) for result in report.results if result.status == "pass"}
    assert report.environment.device == "standin:0" and {("sin", "float16"), ("tensor_split", "float32")} <= passed
    assert {r.status for r in report.results if (r.probe, r.dtype) == ("linalg.det", "float16")} == {"skip"}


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


@only_on("h100")
def test_a_scan_says_what_the_cpu_has_too_and_its_cures_work_on_the_device(capsys):
    status = main(["scan", "--select", "gather,scatter_reduce", "--axes", "none", "--fail-on", "new"])
    printed, report = " ".join(capsys.readouterr().out.split()), store.load(store.saved()[0])
    labels = {(result.probe, result.on_cpu, result.stock) for result in report.findings}
    assert labels == {("gather", False, None), ("scatter_reduce", True, "short-index")}
    assert status == 1 and printed.startswith("NEW: gather (low-precision sum). It shows on this device only.")

    table, index = torch.zeros(1, dtype=torch.bfloat16, device=DEVICE), torch.zeros(4096, device=DEVICE).long()

    def gradient():
        return gradients(lambda table: table.gather(0, index), [table], torch.ones_like(index).bfloat16())[1].item()

    with gradlint.patch(report):
        assert gradient() == 4096
    assert gradient() < 4096


def test_the_first_large_call_may_come_inside_a_checkpoint():
    has_sound_float64.cache_clear()
    layer, x = torch.nn.Linear(64, 1024, device=DEVICE), drawn(256, 64).to(DEVICE)
    with gradlint.watch(save=False, memory=16) as watcher:
        checkpoint(layer, x, use_reentrant=False).backward(torch.ones(256, 1024, device=DEVICE))
    assert watcher.report.ok, str(watcher.report)


@only_on("h100")
def test_a_call_is_judged_under_the_tf32_switches_that_it_ran_with():
    layer, switches = torch.nn.Linear(64, 64, device=DEVICE), torch.backends.cuda.matmul
    with gradlint.watch(save=False) as watcher:
        switches.allow_tf32 = True
        layer(drawn(32, 64).to(DEVICE)).square().sum().backward()
        switches.allow_tf32 = False
    assert watcher.report.ok and not watcher.report.findings and not switches.allow_tf32


@only_on("h100")
def test_a_block_of_a_large_product_is_not_allowed_the_split_sums_of_a_small_one():
    layer = torch.nn.Linear(1024, 2048, bias=False, device=DEVICE, dtype=torch.bfloat16)
    x, grad_output = (drawn(4096, width, dtype=torch.bfloat16, seed=width).to(DEVICE) for width in (1024, 2048))
    noisy = Spoiling({"linear": lambda gradient: gradient.mul_(1 + 0.02 * torch.randn_like(gradient).sign())})
    with gradlint.watch(save=False, memory=256) as watcher, noisy:
        layer(x).backward(grad_output)
    assert [finding.op for finding in watcher.report.findings] == ["linear"]


def test_a_run_on_the_device_is_compared_with_one_on_the_cpu():
    def traced(*options, device):
        with gradlint.watch(save=False, memory=0.001) as watcher:
            train(*options, device=device)
        return watcher.report

    on_cpu, names = traced(device="cpu"), ("old", "new")
    runs = compare_traces(on_cpu, traced(device=DEVICE), names)
    assert not (runs.partings or runs.notes) and len(runs.points) > 150
    (parting,) = compare_traces(on_cpu, traced("wrong_backward", device=DEVICE), names).partings
    assert parting.module == "LM.blocks.1.proj"
