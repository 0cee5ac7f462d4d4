"""A NaN on a step that is not checked is explained in the run that meets it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradlint
from gradlint.audit.nan.steps import HISTORY_STEPS
from gradlint.report.formats import html, markdown

BAD = 13


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        hidden = self.up(self.norm(x))
        return x + self.down(hidden * hidden.tanh())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(8, 8), nn.Linear(8, 4)
        self.blocks = nn.Sequential(Block(), Block(), Block())

    def forward(self, batch, *, extra=None):
        return self.head(self.blocks(self.first(batch["pixels"] if extra is None else batch["pixels"] + extra)))


class Training:
    """`loss` takes this object, whose `is_bad` is true on one step."""

    def __init__(self, loss, steps=BAD + 6, bad=BAD):
        self.model, self.loss, self.steps, self.bad = Model(), loss, steps, bad
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.02)

    def __call__(self):
        for step in range(1, self.steps + 1):
            self.x, self.labels, self.is_bad = torch.randn(6, 8), torch.randint(4, (6,)), step == self.bad
            self.loss(self).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def logits(self, **keywords):
        return self.model({"pixels": self.x}, **keywords)

    def usual_loss(self):
        return F.cross_entropy(self.logits(), self.labels)


def test_bad_data_is_named_by_its_input_and_sample(audit, reading):
    def loss(run):
        if run.is_bad:
            run.x[4, 2] = torch.nan
        return run.usual_loss()

    [finding] = audit(Training(loss)).findings
    assert (finding.status, finding.cause, finding.params["step"]) == ("fail", "non-finite input", BAD)
    assert "`batch['pixels']` of Model came with NaN in sample 4" in finding.message


def test_a_keyword_argument_is_named_too(audit, reading):
    def loss(run):
        extra = torch.zeros(6, 8)
        extra[[1, 3]] = torch.inf if run.is_bad else 0
        return F.cross_entropy(run.logits(extra=extra), run.labels)

    [finding] = audit(Training(loss)).findings
    assert "`extra` of Model came with Inf" in finding.message and "samples 1, 3" in finding.message


def test_complex_data_and_weights_are_measured(audit, reading):
    run = Training(lambda run: run.model(run.x.cfloat() * (torch.nan if run.is_bad else 1)).abs().sqrt().mean())
    run.model = nn.Linear(8, 4, dtype=torch.complex64)
    run.optimizer = torch.optim.SGD(run.model.parameters(), 0.02)
    [finding] = audit(run).findings
    assert (finding.status, finding.cause, finding.params["step"]) == ("fail", "non-finite input", BAD)


def test_a_bad_target_is_blamed_and_not_the_loss(audit, reading):
    def loss(run):
        target = torch.randn(6, 4)
        target[2, 0] = torch.nan if run.is_bad else 0
        return F.mse_loss(run.logits(), target)

    [finding] = audit(Training(loss)).findings
    assert finding.cause == "non-finite input" and "its target had NaN in sample 2" in finding.message


def test_nan_in_data_that_the_model_always_masks_takes_no_blame(audit, reading):
    class Imputing(Model):
        def forward(self, batch):
            return super().forward({"pixels": batch["pixels"].nan_to_num()})

    def loss(run):
        run.x[0, 0] = torch.nan
        return run.usual_loss() + (run.model.head.bias.square() * (not run.is_bad)).sum().sqrt()

    run = Training(loss)
    run.model.__class__ = Imputing
    assert [(finding.op, finding.cause) for finding in audit(run).findings] == [("sqrt", "non-finite maths")]


@pytest.mark.parametrize(
    ("op", "term", "advice"),
    [
        ("sqrt", lambda y, keep: (y.square().sum(1) * keep).sqrt(), "under the root"),
        ("log", lambda y, keep: -(y.softmax(1) * keep).log(), "log_softmax"),
        ("div", lambda y, keep: y.square() / (y.detach().abs().sum() * keep), "to the divisor"),
        ("pow", lambda y, keep: (y.square() + 100 * keep - 99).pow(0.7), "its base to a small"),
        ("acos", lambda y, keep: (y.tanh() / 2 + 2 - 2 * keep).acos(), "inside -1 and 1"),
        ("exp", lambda y, keep: (y + 200 - 200 * keep).exp(), "logsumexp"),
    ],
)
def test_an_op_that_leaves_its_domain_is_named_with_its_line(audit, reading, op, term, advice):
    def loss(run):
        logits = run.logits()
        return F.cross_entropy(logits, run.labels) + 0.01 * term(logits, 0.0 if run.is_bad else 1.0).mean()

    [finding] = audit(Training(loss)).findings
    cause = "out of range" if op == "exp" else "non-finite maths"
    assert (finding.op, finding.cause, finding.params["step"]) == (op, cause, BAD)
    assert advice in finding.message and finding.source == f"{__file__}:{term.__code__.co_firstlineno}"


def test_an_inf_inside_the_model_is_narrowed_to_its_module_though_a_tanh_absorbs_it(audit, reading):
    run = Training(Training.usual_loss)
    run.model.blocks[1].up.register_forward_hook(lambda *call: call[-1] * (torch.inf if run.is_bad else 1))
    [finding] = audit(run).findings
    assert (finding.module, finding.cause) == ("blocks.1.up", "non-finite value")
    assert "forward pass" in finding.message and f"--at {BAD}" in finding.message


def test_a_nan_in_the_backward_pass_is_narrowed_to_its_block(audit, reading):
    def spoil(module, arguments, output):
        output.register_hook(lambda gradient: gradient * (torch.nan if run.is_bad else 1))

    run = Training(Training.usual_loss)
    run.model.blocks[1].up.register_forward_hook(spoil)
    [finding] = audit(run).findings
    assert finding.module.startswith("blocks.1") and "backward pass" in finding.message


def test_a_weight_that_other_code_spoiled_is_named(audit, reading):
    def loss(run):
        if run.is_bad:
            run.model.first.weight.data[0] = torch.nan
        return run.usual_loss()

    [finding] = audit(Training(loss)).findings
    assert finding.cause == "non-finite input" and "first.weight was not finite before" in finding.message


def jumping_rate(run):
    if run.is_bad:
        run.optimizer.param_groups[0]["lr"] = 5.0
    return F.mse_loss(run.logits(), run.x[:, :4])


def test_a_divergence_is_dated_and_a_float32_model_is_not_told_to_use_float32(audit, reading):
    report = audit(Training(jumping_rate, steps=40))
    [finding] = report.findings
    assert (finding.cause, finding.history.onset) == ("divergence", BAD)
    assert "the learning rate jumped from 0.02 to 5" in finding.message and "float32" not in str(report)
    rates = {step.step: step.learning_rate for step in finding.history.steps}
    assert (rates[BAD - 1], rates[BAD]) == (0.02, 5.0) and max(rates) == finding.params["step"] > BAD


def test_a_divergence_is_traced_to_a_huge_sample(audit, reading):
    def loss(run):
        run.x[3] *= 1000 if run.is_bad else 1
        return F.mse_loss(run.logits(), run.x[:, :4])

    [finding] = audit(Training(loss, steps=40)).findings
    assert (finding.cause, finding.history.onset) == ("divergence", BAD) and "sample 3" in finding.message


def test_every_format_shows_the_last_steps(audit):
    report = audit(Training(jumping_rate, steps=40))
    loss = f"{report.findings[0].history.steps[BAD - 1].loss:.3g}"
    assert f" {loss} " in str(report) and "learning rate\n" in str(report)
    assert f"| {BAD} | {loss} |" in markdown.render(report)
    assert f"<td>{BAD}</td><td>{loss}</td>" in html.render(report)


def test_the_history_is_bounded(audit):
    def loss(run):
        return run.model.head(run.x * (torch.nan if run.is_bad else 1)).square().mean()

    steps = HISTORY_STEPS + 20
    [finding] = audit(Training(loss, steps, bad=steps), ignore=["untrained-weights"]).findings
    assert [step.step for step in finding.history.steps] == list(range(21, steps + 1))


def test_a_program_that_raises_at_the_sight_of_a_nan_loss_has_it_explained(reading):
    def loss(run):
        run.labels[:] = -100 if run.is_bad else run.labels
        value = run.usual_loss()
        if not value.isfinite():
            raise FloatingPointError
        return value

    with pytest.raises(FloatingPointError), gradlint.watch(save=False) as watcher:
        Training(loss)()
    [finding] = watcher.report.findings
    assert (finding.op, finding.params["step"]) == ("cross_entropy", BAD)


def test_a_spike_that_stays_finite_is_no_finding(audit, reading):
    def loss(run):
        value = run.usual_loss()
        return value + 1e6 * run.is_bad

    assert not audit(Training(loss)).findings


def test_the_history_of_a_dropped_batch_has_its_own_gradient_norm(audit, reading):
    model = nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.02)

    def program():
        for step in range(1, BAD + 4):
            kept = torch.full((6, 1), float(step != BAD))
            loss = (model(torch.randn(6, 8)).square() * kept).sum() / kept.sum()
            optimizer.zero_grad()
            loss.backward()
            if step != BAD:
                optimizer.step()

    [finding] = audit(program).findings
    last = finding.history.steps[-1]
    assert (last.loss, last.gradient_norm) == ("NaN", "NaN")
