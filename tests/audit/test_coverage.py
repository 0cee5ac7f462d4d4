"""An audit says what it did not judge, and is then not ok."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradlint.cli.exits import FailOn, outcome
from gradlint.report.display import Report

aten = torch.ops.aten


class ThroughSparse(nn.Module):
    """Its sparse product cannot be judged. Only `first` lies behind that."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 5), nn.Linear(5, 15)

    def forward(self, x):
        return self.last(torch.sparse.mm(torch.eye(len(x)).to_sparse(), self.first(x)))


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for shape in batches:
        optimizer.zero_grad()
        model(torch.randn(shape)).square().mean().backward()
        optimizer.step()


def test_the_headline_counts_the_weights_behind_a_call_that_was_not_judged(audit):
    report = audit(lambda: train(ThroughSparse(), [(4, 5)] * 3))
    assert (report.coverage.weights, report.coverage.judged_weights) == (120, 90)
    assert "75% of 120 trainable weights" in str(report) and "Not judged: _sparse_mm in ThroughSparse" in str(report)
    assert [result.op for result in report.results if result.unjudged] == ["_sparse_mm"]
    assert not report.ok and outcome(report, FailOn.fail).status == 3


def test_an_ignored_call_is_named_and_leaves_the_run_ok(audit):
    report = audit(lambda: train(ThroughSparse(), [(4, 5)] * 3), ignore=["_sparse_mm"])
    assert report.ok and report.coverage.judged_weights == 90 and "(ignored)" in str(report)


def test_a_run_with_no_backward_pass_is_not_ok(audit):
    report = audit(lambda: nn.Linear(4, 4)(torch.randn(2, 4)))
    assert report.judged and not report.ok
    assert tuple(outcome(report, FailOn.fail)) == (3, "no backward pass ran")


def test_a_saved_report_without_these_counts_keeps_its_meaning(audit):
    saved = audit(lambda: nn.Linear(4, 4)(torch.randn(2, 4))).model_dump()
    old = {name: saved["coverage"][name] for name in list(saved["coverage"])[:6]}
    assert Report.model_validate(saved | {"coverage": old}).ok


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_weights_inside_a_checkpoint_are_counted(audit, reentrant):
    block = nn.Sequential(nn.Linear(5, 5), nn.Tanh())
    x = torch.randn(4, 5, requires_grad=True)
    report = audit(lambda: checkpoint(block, x, use_reentrant=reentrant).square().sum().backward())
    assert report.ok and (report.coverage.weights, report.coverage.judged_weights) == (30, 30)


def test_a_short_last_batch_is_checked_the_first_time_that_it_comes(audit):
    report = audit(lambda: train(nn.Linear(8, 8), [(32, 8)] * 20 + [(13, 8)]))
    checked = {r.params["shapes"]: r.params["step"] for r in report.results if r.op == "linear"}
    assert checked == {"32x8, 8x8, 8": 1, "13x8, 8x8, 8": 21}
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_a_short_batch_is_checked_though_every_batch_has_a_new_length(audit):
    report = audit(lambda: train(nn.Linear(8, 8), [(32, 40 + length, 8) for length in range(30)] + [(13, 5, 8)]))
    assert report.ok and report.coverage.checked_steps == 4
    assert any(
        r.status == "pass" and r.params["shapes"].startswith("13x5x8") for r in report.results if r.op == "linear"
    )
    assert [r.message[:7] for r in report.results if r.op == "batches of other shapes"] == ["27 more"]


def test_a_gradient_that_only_a_later_pass_asks_for_is_judged(audit):
    layer, x = nn.Conv1d(2, 2, 3), torch.randn(3, 2, 9, requires_grad=True)

    def program():
        loss = layer(x).square().sum()
        torch.autograd.grad(loss, layer.bias, retain_graph=True)
        loss.backward()

    [result] = [result for result in audit(program).results if result.op == "conv1d"]
    assert {gradient.name for gradient in result.gradients} == {"input", "weight", "bias"}


def with_gradient_penalty():
    critic = nn.Sequential(nn.Conv2d(2, 4, 3), nn.GELU(), nn.Flatten(), nn.LayerNorm(64), nn.Linear(64, 1))
    x = torch.randn(4, 2, 6, 6, requires_grad=True)
    [slope] = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
    (slope.flatten(1).norm(dim=1) - 1).square().mean().backward()


def test_the_second_derivatives_of_a_gradient_penalty_are_judged(audit):
    report = audit(with_gradient_penalty)
    assert report.ok and report.coverage.judged_weights == report.coverage.weights > 0
    assert {"gelu (second derivative)", "conv2d (second derivative)"} <= {r.op for r in report.results if r.gradients}


def test_a_wrong_second_derivative_is_found(audit):
    class Spoil(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: 1.1 * g)

    def gelu_backward(grad_output, input, approximate="none"):
        """The first derivative is right, and its own gradient with respect to the input is not."""
        x = Spoil.apply(input)
        return grad_output * (torch.special.ndtr(x) + x * torch.exp(-x * x / 2) / (2 * torch.pi) ** 0.5)

    library = torch.library.Library("aten", "IMPL")
    library.impl("gelu_backward", gelu_backward, "AutogradCPU")
    try:
        findings = audit(with_gradient_penalty).findings
    finally:
        library._destroy()
    assert [finding.op for finding in findings] == ["gelu (second derivative)"]


def spectral_loss():
    wave = torch.randn(2, 400, requires_grad=True)
    spectrum = torch.stft(wave, 64, window=torch.hann_window(64), return_complex=True)
    filtered = spectrum * torch.randn(33, 1, dtype=torch.cfloat, requires_grad=True).conj()
    (F.l1_loss(filtered.abs(), torch.ones(())) + torch.fft.irfft(filtered, dim=1).square().mean()).backward()


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_complex_ops_are_judged(audit, planted):
    report = audit(spectral_loss)
    assert report.ok and {"stft", "mul", "abs", "fft_irfft"} <= {r.op for r in report.results if r.gradients}
    with planted(aten.reflection_pad1d_backward.default, True):
        assert [finding.op for finding in audit(spectral_loss).findings] == ["stft"]


def test_a_reference_that_no_call_used_is_listed(audit):
    report = audit(lambda: train(nn.Linear(4, 4), [(2, 4)]), references={"Gleu": torch.sin})
    assert report.ok and [result.status for result in report.results if result.op == "Gleu"] == ["skip"]
