import math

import pytest
import torch

RULE = "constant-loss-term"
FAULTY = {
    "item": ("fail", lambda main, extra: main + 0.3 * extra.item()),
    "float": ("fail", lambda main, extra: (main - float(extra.detach())) / 2),
    "stack": ("fail", lambda main, extra: torch.stack([main, extra.data]).mean()),
    "detach": ("warn", lambda main, extra: main + extra.detach()),
}
SOUND = {
    "logged": lambda main, extra: (extra.item(), main + extra + math.log(2))[1],
    "logged beside a constant that changes": lambda main, extra: (extra.item(), main + torch.rand(3).sum())[1],
    "weight from a detached loss": lambda main, extra: main / main.detach() + extra / extra.item(),
    "straight-through": lambda main, extra: main + (extra - main).detach(),
    "switched off": lambda main, extra: main + 0 * extra.item(),
    "too small to matter": lambda main, extra: main + 1e-7 * extra.detach(),
    "baseline": lambda main, extra: (main - extra.detach()).square(),
}


def training(loop, layers, combine):
    def loss(x):
        hidden = layers[0](x)
        return combine(layers[1](hidden).square().mean(), hidden.abs().mean())

    return loop(loss, *layers)


@pytest.mark.parametrize("name", FAULTY)
def test_a_term_without_a_gradient_is_found_where_it_leaves_the_graph(found, loop, layers, name):
    expected, combine = FAULTY[name]
    [(status, rule, line)] = found(training(loop, layers, combine))
    assert (status, rule) == (expected, RULE) and line.startswith(f'"{name}"')


@pytest.mark.parametrize("name", SOUND)
def test_sound_uses_of_a_detached_value_are_silent(found, loop, layers, name):
    assert not found(training(loop, layers, SOUND[name]))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_gradient_penalty_needs_its_graph(audit, loop, layers, create_graph):
    def loss(x):
        score = layers[0](x.requires_grad_()).tanh().sum()
        (gradient,) = torch.autograd.grad(score, x, create_graph=create_graph, retain_graph=True)
        return score + gradient.square().mean()

    findings = audit(loop(loss, layers[0])).findings
    assert [("create_graph=True" in finding.message, finding.status) for finding in findings] == [(True, "fail")] * (
        not create_graph
    )


FAULTY_PER_SAMPLE = {
    "detach": ("warn", lambda main, extra: (main + 0.1 * extra.detach()).mean()),
    "data": ("fail", lambda main, extra: ((extra.data + main) * (torch.arange(6) < 4)).sum() / 4),
    "one number": ("warn", lambda main, extra: (main + extra.mean().detach()).mean() + main.sum()),
    "in place": ("warn", lambda main, extra: (2 * main).add_(extra.detach())[1:].sum()),
}
SOUND_PER_SAMPLE = {
    "with its gradient": lambda main, extra: (main + extra + torch.rand(6)).mean(),
    "baseline": lambda main, extra: (main - extra.detach()).mean(),
    "negated baseline": lambda main, extra: (-extra.detach() + main).mean(),
    "straight-through": lambda main, extra: (main + (extra - main).detach()).mean(),
    "scaled gradient": lambda main, extra: (0.2 * main + 0.8 * main.detach()).mean(),
    "log-sum-exp": lambda main, extra: ((main - (top := extra.detach())).exp().log() + top).mean(),
    "part of a prediction": lambda main, extra: (main + extra.detach()).square().mean(),
    "part of a product": lambda main, extra: ((main + extra.detach()) * main).mean(),
    "only logged": lambda main, extra: ((main + extra.detach()).mean().item(), main.mean())[1],
    "masked out": lambda main, extra: main.mean() + 0 * (main + extra.detach()).mean(),
}


def per_sample_training(loop, layers, combine):
    def loss(x):
        hidden = layers[0](x)
        return combine(layers[1](hidden).square().mean(1), hidden.abs().mean(1))

    return loop(loss, *layers)


@pytest.mark.parametrize("name", FAULTY_PER_SAMPLE)
def test_a_term_without_a_gradient_is_found_before_the_mean_too(found, loop, layers, name):
    expected, combine = FAULTY_PER_SAMPLE[name]
    [(status, rule, line)] = found(per_sample_training(loop, layers, combine))
    assert (status, rule) == (expected, RULE) and line.startswith(f'"{name}"')


@pytest.mark.parametrize("name", SOUND_PER_SAMPLE)
def test_sound_uses_of_a_detached_value_for_each_sample_are_silent(found, loop, layers, name):
    assert not found(per_sample_training(loop, layers, SOUND_PER_SAMPLE[name]))
