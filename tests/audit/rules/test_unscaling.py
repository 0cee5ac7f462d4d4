import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_


def training(layer, actions, fused):
    def program():
        weights = list(layer.parameters())
        optimizer, scaler = torch.optim.Adam(weights, 0.01, fused=fused), torch.amp.GradScaler("cpu")
        do = {
            "scaled": lambda: scaler.scale(layer(torch.randn(6, 8)).square().sum()).backward(),
            "plain": lambda: layer(torch.randn(6, 8)).square().sum().backward(),
            "unscale": lambda: scaler.unscale_(optimizer),
            "clip": lambda: clip_grad_norm_(weights, 1.0),
            "clamp": lambda: clip_grad_value_(weights, 0.5),
            "clip_scaled": lambda: clip_grad_norm_(weights, 0.1 * scaler.get_scale()),
            "norm": lambda: clip_grad_norm_(weights, torch.inf),
            "average": lambda: [weight.grad.div_(48) for weight in weights],
            "by_hand": lambda: [weight.grad.div_(scaler.get_scale()) for weight in weights],
            "step": lambda: (scaler.step(optimizer), scaler.update()),
            "bare_step": optimizer.step,
        }
        for _ in range(3):
            optimizer.zero_grad()
            for action in actions.split():
                do[action]()

    return program


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("actions", "words"),
    [
        ("scaled clip step", "real threshold is 1.5e-05 and not 1"),
        ("scaled clamp unscale step", "clipped while they are still scaled"),
        ("scaled by_hand step", "by the scaler again"),
        ("scaled bare_step", "65536 times too large"),
        ("scaled plain step", "this loss is not scaled"),
        ("scaled unscale scaled step", "already unscaled"),
    ],
)
def test_each_wrong_order_fails(audit, layers, actions, words, fused):
    [finding] = audit(training(layers[0], actions, fused)).findings
    assert (finding.status, finding.op) == ("fail", "unscaling") and words in finding.message


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "actions",
    [
        "scaled scaled unscale clip step",
        "scaled clip_scaled step",
        "scaled norm average step",
        "scaled by_hand clip bare_step",
    ],
)
def test_each_sound_order_passes(audit, layers, actions, fused):
    report = audit(training(layers[0], actions, fused))
    assert [result.status for result in report.results if result.op == "unscaling"] == ["pass"]
