"""A NaN between checked steps fails if it reaches the weights, and otherwise warns."""

import pytest
import torch
from torch import nn

from gradlint.audit.nan.monitor import ACCELERATOR_LAG as LAG
from gradlint.audit.nan.weights import SAMPLED_ELEMENTS

pytestmark = pytest.mark.usefixtures("reading")


@pytest.fixture
def monitored(audit):
    def monitored(nan_losses, nan_gradients=None):
        """`nan_gradients` maps a step to the weight, "sampled" or "big", whose gradient gets a NaN."""
        weights = {"sampled": nn.Parameter(torch.ones(2)), "big": nn.Parameter(torch.ones(SAMPLED_ELEMENTS + 1))}
        optimizer = torch.optim.SGD(weights.values(), 0.1)

        def program():
            for step in range(1, LAG + 5):
                optimizer.zero_grad()
                loss = sum(weight.mean() for weight in weights.values())
                if name := (nan_gradients or {}).get(step):
                    weights[name].register_hook(lambda gradient: gradient * torch.nan)
                (loss + (torch.nan if step in nan_losses else 0.0)).backward()
                optimizer.step()

        return [(finding.status, finding.params["step"]) for finding in audit(program).findings]

    return monitored


def test_a_finite_run_has_no_finding(monitored):
    assert monitored(nan_losses=[]) == []


@pytest.mark.parametrize("step", [5, LAG + 1, LAG + 4])
def test_a_nan_loss_alone_is_a_warning(monitored, step):
    assert monitored(nan_losses=[step]) == [("warn", step)]


@pytest.mark.parametrize("weight", ["sampled", "big"])
@pytest.mark.parametrize("step", [5, LAG, LAG + 1, LAG + 4])
def test_a_nan_loss_that_reaches_any_weight_fails(monitored, step, weight):
    assert monitored(nan_losses=[step], nan_gradients={step: weight}) == [("fail", step)]


@pytest.mark.parametrize("step", [7, LAG + 1, LAG + 3])
def test_a_harmless_nan_loss_does_not_hide_a_later_one(monitored, step):
    assert sorted(monitored(nan_losses=[5, step], nan_gradients={step: "big"})) == [("fail", step), ("warn", 5)]


def test_a_nan_gradient_fails_though_the_loss_is_finite(monitored):
    assert monitored(nan_losses=[], nan_gradients={5: "sampled"}) == [("fail", 5)]
