import pytest
import torch
from torch import nn

from gradlint.audit.nan.weights import SAMPLED_ELEMENTS

aten = torch.ops.aten


def vector(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize(
    ("program", "op", "cause", "words"),
    [
        (lambda: (vector(1, -1) * 2).log().tanh().sum(), "log", "non-finite maths", "NaN in its result"),
        (lambda: (vector(1, 0) * 2).sqrt().sum(), "sqrt", "non-finite maths", "Inf in the gradient of input"),
        (lambda: (vector(1, 0) * 2).sqrt_().sum(), "sqrt_", "non-finite maths", "Inf in the gradient of input"),
        (lambda: vector(1, 12, dtype=torch.float16).exp().sin().sum(), "exp", "out of range", "1.63e+05"),
        (lambda: (vector(1, 2) - torch.inf).softmax(0).sum(), "softmax", "non-finite maths", "inputs that hold Inf"),
        (lambda: (vector(1, 2) * torch.tensor([1, torch.nan])).sum(), "mul", "non-finite input", "came with the data"),
        (lambda: (lambda x: x.sqrt().where(x > 0, 0).sum())(vector(1, -1)), "sqrt", "non-finite maths", "NaN"),
    ],
)
def test_the_first_op_is_named_and_the_kernel_is_cleared(audit, program, op, cause, words):
    [finding] = audit(lambda: program().backward()).findings
    assert (finding.status, finding.op, finding.cause) == ("fail", op, cause)
    assert words in finding.message and __file__ in finding.source


def test_a_kernel_that_makes_nan_is_blamed_in_a_layer_whose_turn_it_is_not(audit, planted):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.GELU())
    with planted(aten.gelu_backward.default, False, factor=torch.nan):
        [finding] = audit(lambda: model(torch.randn(4, 8)).sum().backward()).findings
    assert (finding.op, finding.module, finding.gradients[0].nan) == ("gelu", "3", 32)
    assert "the kernel is at fault" in finding.message


def test_masks_are_no_finding_and_take_no_blame(audit):
    def masked():
        keep = torch.tensor([1.0, 0.0, 1.0])
        scores = vector(1, 2, 3)
        return scores.masked_fill(keep == 0, -torch.inf).softmax(0)[0] + (scores + keep.log()).softmax(0)[0]

    assert not audit(lambda: masked().backward()).findings
    assert [finding.op for finding in audit(lambda: (masked() + 5).acos().backward()).findings] == ["acos"]


@pytest.mark.parametrize("scaled", [False, True])
def test_a_nan_loss_with_finite_gradients_is_noticed_between_checks(audit, scaled):
    def program():
        weight = nn.Parameter(torch.ones(4))
        optimizer, scaler = torch.optim.SGD([weight], 0.01), torch.amp.GradScaler("cpu", enabled=scaled)
        for step in range(1, 20):
            optimizer.zero_grad()
            scaler.scale(weight.sum() + torch.tensor(-1.0 if step == 15 else 1.0).log()).backward()
            scaler.step(optimizer)
            scaler.update()

    [finding] = audit(program).findings
    assert finding.status == "warn" and "--at 15" in finding.message
    assert [(finding.op, finding.status) for finding in audit(program, at=[15]).findings] == [("log", "warn")]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("breaks_at", [None, 0, 20])
def test_a_scaler_may_find_its_scale_but_not_collapse(audit, fused, breaks_at):
    layer = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(layer.parameters(), 0.01, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=4)

    def program():
        for step in range(45):
            optimizer.zero_grad()
            output = layer(torch.randn(4, 8)).half()
            loss = output.square().mean()
            if breaks_at is not None and step >= breaks_at:
                loss = loss + (output * 0).sqrt().mean()
            scaler.scale(loss.float()).backward()
            scaler.step(optimizer)
            scaler.update()

    report = audit(program)
    assert scaler.get_scale() < 2.0**22
    # Where sound steps came first, the one on which the root first met 0 is a warning of its own.
    collapse, first = ("fail", "sqrt", "loss scale collapsed"), ("warn", "sqrt", "non-finite maths")
    expected = {None: [], 0: [collapse], 20: [collapse, first]}[breaks_at]
    assert sorted((finding.status, finding.op, finding.cause) for finding in report.findings) == expected
    assert breaks_at == 0 or report.coverage.backward_checked >= 4


def empty_batches(on, poisoned=(), optimize=True):
    """The loss is NaN on the steps in `on`. On those in `poisoned`, so is the gradient of an unsampled weight."""

    def program():
        layer, big = nn.Linear(8, 4), nn.Parameter(torch.ones(SAMPLED_ELEMENTS + 1))
        optimizer = torch.optim.SGD([*layer.parameters(), big], 0.1)
        for step in range(1, 16):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(layer(torch.randn(4, 8)), torch.full((4,), -100 if step in on else 1))
            (loss + (big * (-1 if step in poisoned else 1)).sqrt().mean()).backward()
            if optimize:
                optimizer.step()

    return program


@pytest.mark.parametrize("at", [[], [12]])
def test_a_nan_loss_that_reaches_no_weight_is_one_warning(audit, at):
    report = audit(empty_batches(on=[12, 13]), at=at)
    [finding] = report.findings
    assert (finding.status, finding.op, finding.params["step"]) == ("warn", "cross_entropy", 12)
    assert "reached no weight" in finding.message and report.ok


@pytest.mark.parametrize("at", [[], [12], [14], [12, 14]])
def test_the_warning_does_not_hide_a_later_nan_in_a_gradient(audit, at):
    findings = audit(empty_batches(on=[12], poisoned=[14]), at=at).findings
    assert sorted((finding.params["step"], finding.status) for finding in findings) == [(12, "warn"), (14, "fail")]


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("at", [[], [12]])
def test_a_nan_loss_fails_if_it_reaches_a_gradient_that_is_not_sampled(audit, at, optimize):
    report = audit(empty_batches(on=[], poisoned=[12], optimize=optimize), at=at, ignore=["untrained-weights"])
    assert [finding.status for finding in report.findings] == ["fail"]


def test_a_nan_loss_with_no_backward_pass_claims_nothing_of_the_weights(audit):
    [finding] = audit(lambda: vector(1, -1).log().sum()).findings
    assert finding.status == "warn" and "No gradient was measured after it" in finding.message


@pytest.mark.parametrize("at", [[], [12]])
def test_a_nan_loss_whose_step_a_scaler_skips_is_a_warning(audit, at):
    def program():
        weight = nn.Parameter(torch.ones(4))
        optimizer, scaler = torch.optim.SGD([weight], 0.01), torch.amp.GradScaler("cpu")
        for step in range(1, 16):
            optimizer.zero_grad()
            scaler.scale((weight * (-1 if step == 12 else 1)).sqrt().sum()).backward()
            scaler.step(optimizer)
            scaler.update()

    [finding] = audit(program, at=at).findings
    assert (finding.status, finding.params["step"]) == ("warn", 12) and "sqrt" in f"{finding.op} {finding.message}"
    assert "GradScaler skipped that step" in finding.message


def test_a_kernel_that_makes_a_nan_loss_fails_though_no_weight_is_reached(audit):
    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sum() * (1 if x.dtype == torch.float64 else torch.nan)

        @staticmethod
        def backward(ctx, grad_output):
            return grad_output.expand(2)

    [finding] = audit(lambda: Sum.apply(vector(1, 2)).backward()).findings
    assert (finding.op, finding.status) == ("Sum", "fail") and "the kernel is at fault" in finding.message
