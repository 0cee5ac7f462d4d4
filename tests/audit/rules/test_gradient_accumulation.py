from functools import partial

import pytest
import torch

RULE = "gradient-accumulation"


def training(layer, actions, steps=4):
    """Each letter is a backward pass, one with a spike, a step, or a way to clear or read the gradients."""
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)

    def backward(size):
        layer(size * torch.randn(6, 8)).square().mean().backward()

    do = {
        "b": partial(backward, 1),
        "B": partial(backward, 100),
        "s": optimizer.step,
        "z": optimizer.zero_grad,
        "k": lambda: optimizer.zero_grad(set_to_none=False),
        "d": lambda: [param.grad.data.zero_() for param in layer.parameters()],
        "m": lambda: [param.grad.mul_(0.9) for param in layer.parameters()],
        "c": lambda: torch.nn.utils.clip_grad_norm_(layer.parameters(), 0.1),
        "r": lambda: layer.weight.grad.sign(),
    }
    return lambda: [do[letter]() for letter in actions * steps]


@pytest.mark.parametrize(
    ("actions", "words"),
    [
        ("bs", "not cleared"),
        ("bbcs", "not cleared"),
        ("zbzbzbs", "sees 1 of its 3 backward passes"),
        ("zbczbczbczBs", "sees 1 of its 4 backward passes"),
        ("zsb", "sees 0 of its 1 backward passes"),
        ("bks", "sees 0 of its 1 backward passes"),
    ],
)
def test_old_and_lost_passes_fail(audit, layers, actions, words):
    [finding] = [finding for finding in audit(training(layers[0], actions)).findings if finding.op == RULE]
    assert finding.status == "fail" and words in finding.message


@pytest.mark.parametrize(
    "actions", ["zbs", "bsz", "bbbcsk", "bsd", "bsm", "brzbsz", "Bczbsz", "bssz", "z" + "b" * 70 + "s"]
)
def test_sound_orders_are_silent(found, layers, actions):
    assert not found(training(layers[0], actions))


def test_passes_that_only_warm_up_are_silent(found, layers):
    warm_up, train = training(layers[0], "bz"), training(layers[0], "bsz")
    assert not found(lambda: [program() for program in (warm_up, train)])


def test_clearing_that_stops_later_is_found_in_the_next_round(audit, layers):
    first, second = training(layers[0], "zbs", 12), training(layers[0], "bs", 12)
    [finding] = audit(lambda: (first(), second()), every=20).findings
    assert finding.op == RULE and finding.params["step"] > 12
