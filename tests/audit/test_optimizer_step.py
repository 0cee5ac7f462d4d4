import pytest
import torch
from torch import nn, optim


def stepping(kind, dtype=torch.float32, closure=False, steps=3, **options):
    layer = nn.Linear(70, 50).to(dtype)
    optimizer = kind(layer.parameters(), **options)

    def loss():
        optimizer.zero_grad()
        layer(torch.randn(4, 70, dtype=dtype)).square().mean().backward()

    def program():
        for _ in range(steps):
            optimizer.step(loss) if closure else (loss(), optimizer.step())

    return program


def steps_of(report):
    return [result for result in report.results if result.op.endswith(".step")]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "foreach": True}),
        (optim.SGD, {"lr": 0.1, "momentum": 0.5, "dampening": 0.5, "maximize": True, "closure": True}),
        (optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
        (optim.AdamW, {"lr": 1e-6, "fused": True}),
        (optim.AdamW, {"lr": torch.tensor(0.01)}),
        *((getattr(optim, name), {}) for name in ("RMSprop", "Adagrad", "Adadelta", "NAdam", "RAdam", "Adamax")),
        (optim.RMSprop, {"centered": True, "momentum": 0.9, "weight_decay": 0.1, "maximize": True, "foreach": True}),
        (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.1, "weight_decay": 0.1}),
        (optim.Adadelta, {"weight_decay": 0.1, "foreach": True}),
        (optim.Adamax, {"weight_decay": 0.1, "foreach": True}),
        (optim.NAdam, {"weight_decay": 0.1, "decoupled_weight_decay": True, "momentum_decay": 0.5}),
        (optim.ASGD, {}),
        (optim.ASGD, {"foreach": True}),
        (optim.Rprop, {}),
    ],
)
def test_sound_steps_pass(audit, kind, options):
    results = steps_of(audit(stepping(kind, **options)))
    assert {(result.status, result.message) for result in results} == {("pass", "")}
    assert any(tensor.name == "update" for result in results for tensor in result.gradients)


@pytest.mark.parametrize("foreach", [False, True])
def test_radam_passes_once_it_rectifies(audit, foreach):
    results = steps_of(audit(stepping(optim.RAdam, steps=8, foreach=foreach), at=[8]))
    assert {result.status for result in results} == {"pass"} and 8 in {result.params["step"] for result in results}


@pytest.mark.parametrize("closure", [False, True])
def test_a_wrong_step_is_found(audit, monkeypatch, closure):
    original = torch.Tensor.addcdiv_
    monkeypatch.setattr(torch.Tensor, "addcdiv_", lambda *args, value: original(*args, value=1.05 * value))
    findings = audit(stepping(optim.AdamW, closure=closure)).findings
    assert {(finding.op, finding.cause) for finding in findings} == {("AdamW.step", "wrong step")}
    assert {finding.module for finding in findings} == {"weight", "bias"}


def test_updates_that_rounding_takes_away_are_reported(audit):
    [finding] = audit(stepping(optim.AdamW, torch.bfloat16, lr=1e-5)).findings
    assert (finding.status, finding.cause) == ("warn", "lost updates")
    assert not audit(stepping(optim.AdamW, torch.bfloat16, lr=1e-2, weight_decay=0)).findings


def test_an_optimizer_of_the_users_own_is_judged_and_counted_once(audit):
    class Doubling(optim.SGD):
        def step(self):
            super().step()
            super().step()

    optim.SGD([torch.zeros(1)])  # which makes the inner steps run the hooks too
    report = audit(stepping(Doubling))
    assert {(result.op, result.status) for result in steps_of(report)} == {("Doubling.step", "pass")}
    assert report.coverage.steps == 3 and not report.findings


@pytest.mark.parametrize(
    ("kind", "route"), [(optim.Adam, "reference"), (optim.RMSprop, "reference"), (optim.Rprop, "float64")]
)
def test_a_result_says_when_the_reference_was_the_optimizers_own_step(audit, kind, route):
    results = [result for result in steps_of(audit(stepping(kind))) if result.gradients]
    assert {(result.route, "own step" in result.note) for result in results} == {(route, route == "float64")}
