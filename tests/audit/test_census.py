"""Code that first runs between rounds, or in another thread."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from gradlint.audit.census import READ_EVERY
from gradlint.audit.schedule import EXTRA_CHECKS
from gradlint.torch_private import next_sequence_number, sequence_number

aten = torch.ops.aten


def training(loss_on, steps=20):
    """`loss_on(step, model, x)`, where the model's first two layers start frozen."""

    def program():
        model = nn.Sequential(nn.Linear(8, 16).requires_grad_(False), nn.GELU(), nn.Linear(16, 4))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            loss_on(step, model, torch.randn(6, 8)).backward()
            optimizer.step()

    return program


def auxiliary(when):
    return lambda step, model, x: (y := model(x)).square().mean() + (nn.functional.silu(y).sum() if when(step) else 0)


def unlisted(report):
    return [result.message for result in report.results if result.op == "a backward pass"]


def test_a_late_unfreeze_is_checked(audit, planted):
    with planted(aten.gelu_backward.default, False):
        report = audit(
            training(lambda step, model, x: model.requires_grad_(True)(x).sum() if step > 12 else model(x).sum())
        )
    assert [(finding.op, finding.params["step"]) for finding in report.findings] == [("gelu", 14)]
    assert not unlisted(report)


@pytest.mark.parametrize(("when", "step"), [(lambda step: step > 12, 14), (lambda step: step % 6 == 0, 18)])
def test_an_auxiliary_loss_is_checked(audit, planted, when, step):
    with planted(aten.silu_backward.default, False):
        report = audit(training(auxiliary(when)))
    assert [(finding.op, finding.params["step"]) for finding in report.findings] == [("silu", step)]
    assert not unlisted(report)


def test_code_that_ran_once_is_listed_with_its_step(audit):
    program = training(auxiliary(lambda step: step == 13))
    report = audit(program)
    [message] = unlisted(report)
    assert "SiluBackward0" in message and message.endswith("--at 13")
    assert report.coverage.backward_checked < report.coverage.backward_calls
    assert not unlisted(audit(program, at=[13]))


def test_a_change_that_keeps_the_size_of_the_graph_is_noticed(audit, planted):
    def loss(step, model, x):
        return (torch.tanh if step > 12 else torch.sigmoid)(model(x)).sum()

    with planted(aten.tanh_backward.default, False):
        assert [finding.op for finding in audit(training(loss, READ_EVERY + 1)).findings] == ["tanh"]


def test_a_loop_of_varying_length_is_no_new_code(audit):
    def loss(step, model, x):
        y = model(x)
        for _ in range(step + 1):
            y = y.tanh()
        return y.sum()

    report = audit(training(loss), budget=1e6)
    assert report.coverage.checked_steps == 2 and not unlisted(report)


def test_endless_new_weights_get_few_checks(audit):
    def loss(step, model, x):
        return model(x).sum() + sum(weight.sum() for weight in weights[:step])

    weights = [nn.Parameter(torch.ones(4)) for _ in range(60)]
    report = audit(training(loss, 60), budget=1e6)
    assert report.coverage.checked_steps == 2 + EXTRA_CHECKS and unlisted(report)


def test_a_forward_pass_in_another_thread_is_listed(audit):
    x = torch.randn(8, requires_grad=True)
    for _ in range(3):  # so that this thread's numbers are ahead
        x.sin()
    with ThreadPoolExecutor(1) as pool:
        report = audit(lambda: pool.submit(x.tanh).result().sum().backward())
    [message] = unlisted(report)
    assert "TanhBackward0" in message and "another thread" in message


@pytest.mark.parametrize("offset", [0, 1, 2])
def test_an_input_may_have_the_sequence_number_of_a_calls_own_node(audit, offset):
    """As when an accelerator's thread reruns a checkpoint on a tensor that the main thread made."""

    def numbered(number):
        while next_sequence_number() < number:
            leaf.view(-1)
        return leaf * 2

    def program():
        number = next_sequence_number() + offset
        x = pool.submit(numbered, number).result()
        assert sequence_number(x.grad_fn) == number
        nn.functional.normalize(x).sin().sum().backward()

    leaf = torch.randn(4, 8, requires_grad=True)
    with ThreadPoolExecutor(1) as outer, ThreadPoolExecutor(1) as pool:
        report = outer.submit(audit, program).result()
    assert [(r.status, len(r.gradients)) for r in report.results if r.op == "normalize"] == [("pass", 1)]
