import pytest
import torch
from torch import nn

from gradlint.audit.coverage.queue import CheckQueue
from gradlint.audit.nan.findings import NanFindings
from gradlint.audit.nan.monitor import ACCELERATOR_LAG, SAMPLED_ELEMENTS, NanMonitor
from gradlint.audit.settings import Settings


def monitored(nan_losses, nan_gradients=None, steps=ACCELERATOR_LAG + 4):
    """Returns the findings of a run. `nan_gradients` maps a step to the weight, "sampled" or "big", that gets one."""
    queue = CheckQueue()
    findings = NanFindings(queue, Settings())
    monitor = NanMonitor(findings)
    weights = {"sampled": nn.Parameter(torch.ones(2)), "big": nn.Parameter(torch.ones(SAMPLED_ELEMENTS + 1))}
    optimizer = torch.optim.SGD(weights.values(), 0.1)
    for queue.step in range(1, steps + 1):
        monitor.before_backward([torch.tensor(torch.nan if queue.step in nan_losses else 1.0)])
        for name, weight in weights.items():
            weight.grad = torch.full_like(weight, torch.nan if (nan_gradients or {}).get(queue.step) == name else 1.0)
        monitor.before_step(optimizer)
        optimizer.step()
        findings.settle_loss()
    monitor.finish()
    return [(result.status, result.params["step"]) for result in queue.results()]


@pytest.fixture(params=["host", "accelerator"], autouse=True)
def _device(request, monkeypatch):
    """On an accelerator, values are read some steps late."""
    if request.param == "accelerator":
        monkeypatch.setattr(NanMonitor, "_is_free_to_read", staticmethod(lambda value: False))


def test_a_finite_run_has_no_finding():
    assert monitored(nan_losses=[]) == []


@pytest.mark.parametrize("step", [3, ACCELERATOR_LAG + 1, ACCELERATOR_LAG + 4])
def test_a_nan_loss_alone_is_a_warning(step):
    assert monitored(nan_losses=[step]) == [("warn", step)]


@pytest.mark.parametrize("weight", ["sampled", "big"])
@pytest.mark.parametrize("step", [3, ACCELERATOR_LAG + 1, ACCELERATOR_LAG + 3, ACCELERATOR_LAG + 4])
def test_a_nan_loss_that_reaches_any_weight_fails(step, weight):
    assert monitored(nan_losses=[step], nan_gradients={step: weight}) == [("fail", step)]


@pytest.mark.parametrize("step", [5, ACCELERATOR_LAG + 1, ACCELERATOR_LAG + 3])
def test_a_harmless_nan_loss_does_not_hide_a_later_one(step):
    assert "fail" in dict(monitored(nan_losses=[3, step], nan_gradients={step: "big"}))


def test_a_nan_gradient_fails_though_the_loss_is_finite():
    assert monitored(nan_losses=[], nan_gradients={5: "sampled"}) == [("fail", 5)]
