import math

import pytest
import torch
from torch import nn, optim


def verdict(audit, rates, dtype=torch.float32, scheduled=False, decay=0.0, fused=None, **settings):
    def program():
        layer = nn.Linear(70, 50).to(dtype)
        optimizer = optim.AdamW(layer.parameters(), 1e-3, weight_decay=decay, fused=fused)
        if scheduled:
            optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
        for rate in rates:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.zero_grad()
            layer(torch.randn(4, 70, dtype=dtype)).square().mean().backward()
            optimizer.step()

    report = audit(program, **settings)
    [result] = [result for result in report.results if result.op == "AdamW.step" and not result.params["shapes"]]
    assert report.findings == [result] * (result.status == "warn")
    return result


def ramp(peak):
    return [1e-10 * (peak / 1e-10) ** (step / 19) for step in range(20)]


def decay(peak):
    return [peak * (1 + math.cos(math.pi * step / 19)) / 2 + 1e-12 for step in range(20)]


@pytest.mark.parametrize(
    ("rates", "dtype", "status"),
    [
        ([*ramp(1e-3), 1e-3], torch.float32, "pass"),
        (ramp(1e-2) + decay(1e-2), torch.bfloat16, "pass"),
        (decay(1e-3), torch.float32, "pass"),
        (ramp(1e-3)[:3], torch.float32, "skip"),
        ([0.0], torch.float32, "skip"),
        (ramp(1e-5) + decay(1e-5), torch.bfloat16, "warn"),
        ([0.0, 1e-5, 1e-5], torch.bfloat16, "warn"),
        ([1e-10] * 3, torch.float32, "warn"),
    ],
)
def test_lost_updates_are_judged_at_the_rate_that_the_run_trains_at(audit, rates, dtype, status):
    assert verdict(audit, rates, dtype, at=[len(rates)] * (0 < rates[-1] < 1e-11)).status == status


def test_a_scheduler_shows_a_warm_up_on_its_first_step(audit):
    result = verdict(audit, [1e-10], scheduled=True)
    assert result.status == "skip" and "as in a warm-up" in result.message


def test_the_advice_fits_the_dtype(audit):
    assert verdict(audit, [1e-10] * 2).message.endswith("raise the learning rate")
    assert verdict(audit, [1e-5] * 2, torch.bfloat16).message.endswith("in float32")


def test_weights_that_have_converged_lose_nothing(audit):
    def program():
        weight = nn.Parameter(torch.ones(100))
        optimizer = optim.SGD([weight], 0.1)
        for scale in (1, 1, 1e-12):
            optimizer.zero_grad()
            (weight.sum() * scale).backward()
            optimizer.step()

    assert not audit(program, at=[3]).findings


def test_a_wrong_step_that_a_warm_up_hides_is_found_after_it(audit, monkeypatch):
    def program():
        weight = nn.Parameter(torch.randn(100) + 3)
        optimizer = optim.AdamW([weight])
        for rate in [*ramp(1e-2), 1e-2]:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()

    original = torch.Tensor.addcdiv_
    monkeypatch.setattr(torch.Tensor, "addcdiv_", lambda *args, value: original(*args, value=1.05 * value))
    assert [(finding.cause, finding.params["step"]) for finding in audit(program).findings] == [("wrong step", 21)]


def test_a_weight_decay_that_rounds_away_is_reported(audit):
    result = verdict(audit, [1e-3] * 2, torch.bfloat16, decay=0.1)
    assert (result.status, result.cause) == ("warn", "lost updates")
    assert "100% of the weight decay" in result.message and "by 10% in 1,000 such steps" in result.message


@pytest.mark.parametrize(
    ("rates", "dtype", "options"),
    [
        *(([rate] * 2, torch.float32, {"decay": 0.01}) for rate in (1e-6, 1e-5, 5e-5)),
        ([*ramp(1e-3), 1e-3], torch.float32, {"decay": 0.1}),
        # These are too small to matter, large enough to be held, and rounded together with the update.
        ([1e-3] * 2, torch.bfloat16, {"decay": 1e-4}),
        ([1e-1] * 2, torch.bfloat16, {"decay": 0.1}),
        ([1e-3] * 2, torch.bfloat16, {"decay": 0.1, "fused": True}),
    ],
)
def test_a_weight_decay_that_is_kept_or_does_not_matter_passes(audit, rates, dtype, options):
    assert verdict(audit, rates, dtype, **options).status == "pass"


def test_a_small_lost_decay_is_reported_once_the_run_is_long_enough(audit, monkeypatch):
    monkeypatch.setattr("gradlint.audit.optimizer.lost_updates.SHORTEST_RUN", 1)
    assert verdict(audit, [1e-2] * 5, torch.bfloat16, decay=0.1).status == "pass"
    assert "in 15 such steps" in verdict(audit, [1e-2] * 15, torch.bfloat16, decay=0.1).message


def test_an_optimizer_that_warms_up_by_itself_loses_nothing(audit):
    def program():
        weight = nn.Parameter(torch.randn(500, dtype=torch.bfloat16))
        optimizer = optim.RAdam([weight], 0.5)
        for _ in range(10):
            weight.grad = torch.randn_like(weight) * 1e-5
            optimizer.step()

    assert audit(program).findings and not audit(program, at=[10]).findings
