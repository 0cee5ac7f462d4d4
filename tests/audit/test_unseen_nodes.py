"""Code that first runs between rounds, or in another thread."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from gradlint.audit.coverage.unseen_nodes import READ_EVERY
from gradlint.audit.step.schedule import EXTRA_CHECKS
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


@pytest.mark.parametrize("ahead", [0, 3])
def test_a_forward_pass_in_another_thread_is_listed(audit, ahead):
    """Two new threads give their nodes the same numbers."""

    def watched():
        for _ in range(ahead):
            x.sin()
        return audit(lambda: pool.submit(x.tanh).result().sum().backward())

    x = torch.randn(8, requires_grad=True)
    with ThreadPoolExecutor(1) as outer, ThreadPoolExecutor(1) as pool:
        [skipped] = [result for result in outer.submit(watched).result().results if result.status == "skip"]
    assert "TanhBackward0" in skipped.op + skipped.message and "another thread" in skipped.message


def test_new_code_is_noticed_in_a_loop_that_uses_autograd_grad(audit, planted):
    def program():
        weight = nn.Parameter(torch.randn(64))
        optimizer = torch.optim.SGD([weight], 0.01)
        for step in range(20):
            (weight.grad,) = torch.autograd.grad((weight.sin().tanh() if step > 12 else weight.sin()).sum(), weight)
            optimizer.step()

    with planted(aten.tanh_backward.default, False):
        assert [finding.op for finding in audit(program).findings] == ["tanh"]


def test_a_graph_that_is_compiled_between_rounds_is_checked(audit, planted):
    loss = torch.compile(lambda y, late: (y.tanh() if late else y.sin()).sum(), backend="aot_eager")
    with planted(aten.tanh_backward.default, False):
        report = audit(training(lambda step, model, x: loss(model(x), step > 12)))
    assert [finding.op for finding in report.findings] == ["compiled graph"]


def test_a_graph_too_long_to_search_is_listed(audit):
    def loss(step, model, x):
        y = model(x)
        for _ in range(70_000 if step == 20 else 1):
            y = y.neg()
        return y.sum()

    assert any("20,000 nodes" in message for message in unlisted(audit(training(loss))))


def test_an_optimizer_need_not_be_hashable(audit):
    class Comparable(torch.optim.SGD):
        __hash__ = None

    def program():
        weight = nn.Parameter(torch.ones(3))
        optimizer = Comparable([weight], 0.1)
        for _ in range(3):
            weight.sum().backward()
            optimizer.step()

    assert audit(program).coverage.steps == 3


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
