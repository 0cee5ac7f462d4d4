"""A fault that fits in TF32's budget is found with TF32 off. Here the CPU is given cuDNN's switch."""

import pytest
import torch
import torch.nn.functional as F

from gradlint.cli.repro import _flags_of
from gradlint.device import backends
from gradlint.device.flags import flags_in_force
from gradlint.probes.registry import installed
from gradlint.repro.script import code
from gradlint.results import Environment
from gradlint.scan.plan import plan
from gradlint.scan.run_case import examine
from gradlint.scan.tf32 import with_tf32_off
from tests.oracle.planting import spoiled

CPU = torch.device("cpu")


@pytest.fixture
def has_tf32(monkeypatch):
    row = backends.Backend("cpu", is_host=True, switches="cuda", has_tf32=lambda capability: True)
    monkeypatch.setitem(backends.BACKENDS, "cpu", row)
    yield
    torch.backends.cudnn.allow_tf32 = True


def added(name):
    cases = with_tf32_off(plan(installed().find(name), {}), flags_in_force(CPU))
    return [case for case in cases if "tf32" in case.axes]


def test_a_device_without_tf32_gets_no_more_cases():
    assert added("conv2d") == added("lstm") == []


def test_only_float32_cases_of_ops_that_use_tf32_are_added(has_tf32):
    assert {case.dtype for case in added("conv2d")} == {case.dtype for case in added("lstm")} == {"float32"}
    assert added("linear") == added("softmax") == []


def test_a_fault_within_the_budget_of_tf32_is_found_and_reproduced_with_it_off(has_tf32, monkeypatch):
    real, seen = F.conv2d, []
    scaled = spoiled(lambda gradient: gradient * 1.0005, in_float64=False)

    def conv2d(input, **options):
        seen.append(torch.backends.cudnn.allow_tf32)
        return real(scaled(input), **options)

    monkeypatch.setattr(F, "conv2d", conv2d)
    on, off = with_tf32_off(plan(installed().find("conv2d"), {"dtype": ["float32"]})[:1], flags_in_force(CPU))
    # In this order, a shared reference would give the second case the budget of the first.
    results = [examine(case, CPU) for case in (on, off, on)]
    assert [result.is_finding for result in results] == [False, True, False]

    script, seen[:] = {}, []
    exec(code(results[1], Environment(torch=torch.__version__, device="cpu", flags=flags_in_force(CPU))), script)
    assert script["main"]() == 1 and not any(seen)


@pytest.mark.parametrize(("matmul", "conv", "tf32"), [(False, True, None), (False, False, False), (True, True, True)])
def test_a_finding_is_shrunk_under_the_flags_of_its_report(matmul, conv, tf32):
    environment = Environment(torch="2", device="cuda:0", flags={"tf32_matmul": matmul, "tf32_conv": conv})
    assert _flags_of(environment).tf32 is tf32
