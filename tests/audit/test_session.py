import gc
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlint
from gradlint.audit import judge
from gradlint.audit.coverage import queue
from gradlint.audit.coverage.call_site import CallSite
from gradlint.audit.step.recorded_call import RecordedCall
from gradlint.errors import InputError
from gradlint.oracle.reference.recording import Recording
from gradlint.report import store
from gradlint.torch_private import function_modes, unregister

aten = torch.ops.aten


def line_of(result):
    path, _, number = result.source.rpartition(":")
    return Path(path).read_text().splitlines()[int(number) - 1]


@pytest.mark.parametrize("autocast", [False, True])
def test_a_sound_run_is_fully_checked_and_keeps_its_bits(net, train, audit, autocast):
    def outcome():
        torch.manual_seed(1)
        random.seed(1)
        model = train(net(), 4, autocast=autocast)
        found.append([*model.state_dict().values(), torch.rand(3), torch.tensor(random.random())])

    found = []
    outcome()
    report = audit(outcome, every=3)
    assert all(map(torch.equal, *found))
    assert report.ok and not report.findings
    assert report.coverage.backward_checked == report.coverage.backward_calls > 12
    assert (report.coverage.steps, report.coverage.checked_steps) == (4, 3)
    assert {"conv2d", "dropout", "scaled_dot_product_attention", "AdamW.step"} <= {r.op for r in report.results}


@pytest.mark.parametrize("in_float64", [False, True])
@pytest.mark.parametrize(
    ("kernel", "op", "module", "text"),
    [
        ("convolution_backward", "conv2d", "conv", "self.conv("),
        ("threshold_backward", "relu", "act", "self.act("),
        ("silu_backward", "silu", "gate", "self.gate("),
        ("native_layer_norm_backward", "layer_norm", "ln", "self.ln("),
        ("_scaled_dot_product_flash_attention_for_cpu_backward", "scaled_dot_product_attention", "Net", "attention("),
        ("nll_loss_backward", "cross_entropy", None, "cross_entropy("),
    ],
)
def test_a_planted_fault_is_the_only_finding(net, train, audit, planted, kernel, op, module, text, in_float64):
    with planted(getattr(aten, kernel).default, in_float64):
        [finding] = audit(lambda: train(net(), 1)).findings
    assert (finding.status, finding.op, finding.module) == ("fail", op, module)
    assert text in line_of(finding)
    assert finding.worst_comparison.ratio == pytest.approx(1.05, abs=1e-3)
    assert finding.call.function.endswith(op)


def test_a_fault_in_the_reference_alone_convicts_no_sound_kernel(net, train, audit, planted):
    with planted(aten._softmax_backward_data.default, in_float64=True):
        report = audit(lambda: train(net(), 1))
    assert not report.findings
    assert [r.status for r in report.results if r.op == "scaled_dot_product_attention"] == ["skip"]


def test_a_weight_that_autocast_shares_is_judged_for_each_use(audit):
    layer, x = nn.Linear(32, 32), torch.randn(8, 32)

    def program():
        with torch.autocast("cpu", torch.bfloat16):
            loss = layer(layer(x).tanh()[:5]).float().square().sum()
        loss.backward()

    results = [result for result in audit(program).results if result.op == "linear"]
    assert [result.status for result in results] == ["pass", "pass"]
    assert all({"weight", "bias"} <= {c.name for c in result.gradients} for result in results)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_calls_are_checked(audit, planted, reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Dropout())

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=reentrant)

    with planted(aten.gelu_backward.default, False):
        report = audit(lambda: Model()(torch.randn(8, 16, requires_grad=True)).square().sum().backward())
    assert [(finding.op, finding.module) for finding in report.findings] == [("gelu", "block.1")]
    assert report.coverage.backward_checked == report.coverage.backward_calls


def test_partial_and_double_backward_raise_no_alarm(audit):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.LayerNorm(16), nn.Linear(16, 1))

    def program():
        x = torch.randn(8, 8, requires_grad=True)
        [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()

    report = audit(program)
    assert report.ok and not report.findings


def test_calls_that_differ_only_in_an_option_are_distinct(audit):
    x = torch.randn(40, requires_grad=True)
    report = audit(lambda: sum(nn.functional.gelu(x, approximate=way) for way in ("none", "tanh")).sum().backward())
    assert len({result.id for result in report.results if result.op == "gelu"}) == 2


def test_layers_that_share_a_call_take_turns(audit):
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16))
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.01), []

    def program():
        for _ in range(3):
            model(torch.randn(4, 16, requires_grad=True)).sum().backward()
            optimizer.step()

    original = CallSite.record
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CallSite, "record", lambda *args: seen.append((args[0].op, args[2])) or original(*args))
        audit(program, every=1, budget=1e6)
    assert [location.module for op, location in seen if op == "linear"] == ["0", "1", "2"]


def test_layers_that_had_no_turn_are_listed_and_checked_on_request(audit):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, slope):
            ctx.save_for_backward(x, slope)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return ctx.saved_tensors[0] * ctx.saved_tensors[1] * gradient, None

    def program():
        x = (torch.rand(64) + 0.5).requires_grad_()
        for slope in (2.0, 2.0, 2.1):
            x = Square.apply(x, torch.tensor(slope))
        x.sum().backward()

    report = audit(program)
    [skip] = [result for result in report.results if result.status == "skip"]
    assert skip.message.startswith("2 more") and "repeated calls" in str(report) and not report.findings
    assert "1 of 3 such calls" in report.results[0].conditions[0]
    report = audit(program, at=[1])
    assert [(result.op, result.status) for result in report.results[:2]] == [("Square", "fail"), ("sum", "pass")]
    assert all(result.status != "skip" for result in report.results)


def test_it_is_switched_off_between_checks_and_finds_a_later_fault(net, train, audit, planted):
    model, modes = net(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    model.register_forward_hook(lambda *_: modes.append(len(function_modes())))

    def program():
        train(model, 4, optimizer)
        with planted(aten.silu_backward.default, False):
            train(model, 3, optimizer)

    [finding] = audit(program, every=6, budget=1e6).findings
    assert modes == [1, 1, 0, 0, 0, 1, 0]
    assert (finding.op, finding.params["step"]) == ("silu", 6)


def test_work_that_does_not_fit_the_budget_waits(net, train):
    with gradlint.watch(budget=1e-9, save=False) as watcher:
        train(net(), 3)
        assert sum(len(site.judged_uses) for site in watcher.queue.sites.values()) == 2
    assert watcher.report.coverage.checked == watcher.report.coverage.calls


def test_a_later_round_is_finished_on_the_steps_after_it(net, train, planted):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradlint.watch(every=40, budget=1e-9, save=False) as watcher:
        train(model, 39, optimizer)
        with planted(aten.silu_backward.default, False):
            train(model, 1, optimizer)
        train(model, 39, optimizer)
        assert [site.op for site in watcher.queue.sites.values() if site.is_finding] == ["silu"]


def test_memory_does_not_grow_with_new_shapes(monkeypatch):
    monkeypatch.setattr(queue, "MOST_SITES", 10)
    layer = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)
    with gradlint.watch(every=1, budget=1e6, save=False) as watcher:
        for rows in range(1, 30):
            layer(torch.randn(rows, 4)).sum().backward()
            optimizer.step()
        gc.collect()
        assert len(watcher.queue.sites) == 10
        assert watcher.context.copies.used == watcher.context.nan_tracker.activations.used == 0
    assert watcher.report.coverage.backward_checked == 2 * 29


def test_inference_keeps_its_fused_path(audit):
    encoder, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(3, 7, 16)
    found = []
    with torch.no_grad():
        report = audit(lambda: found.append(encoder(x)))
        assert torch.equal(found[0], encoder(x))
    assert not report.ok


def test_a_failure_of_its_own_leaves_training_alone(net, train, monkeypatch):
    monkeypatch.setattr(judge, "verdict_on_whole", lambda *_: 1 / 0)
    monkeypatch.setattr(RecordedCall, "_on_grad_outputs", lambda *_: [][0])
    with gradlint.watch(save=False) as watcher:
        train(net(), 3)
    assert watcher.report.coverage.steps == 3
    messages = " ".join(result.message for result in watcher.report.results if result.status == "skip")
    assert "ZeroDivisionError" in messages and "IndexError" in messages


def test_the_report_is_saved_when_the_block_raises_and_nothing_is_left_behind(net, train):
    before = nn.MultiheadAttention.forward, torch.amp.GradScaler.update
    with pytest.raises(KeyError), gradlint.watch() as watcher, torch.device("cpu"):
        train(net(), 1)
        raise KeyError
    assert store.load(store.saved()[0]) == watcher.report
    assert "distinct calls" in str(watcher.report)
    assert not function_modes() and before == (nn.MultiheadAttention.forward, torch.amp.GradScaler.update)


def test_misuse_is_named():
    with pytest.raises(InputError, match="budget must be more than 0"):
        gradlint.watch(budget=float("nan"))
    with gradlint.watch(save=False) as watcher:
        with pytest.raises(InputError, match="cannot be nested"), gradlint.watch():
            pass
        with pytest.raises(InputError, match="once the"):
            _ = watcher.report
    assert not watcher.report.ok


def test_gradients_that_are_by_design_not_the_derivative_are_no_finding(audit):
    def program():
        scores = torch.randn(6, 2, 4, requires_grad=True)
        loss = nn.functional.ctc_loss(scores.log_softmax(-1), torch.tensor([[1, 2], [3, 1]]), (6, 5), (2, 2))
        square = scores[0].T @ scores[0] + torch.eye(4)
        (
            loss + torch.linalg.cholesky(square).sum() + nn.functional.gumbel_softmax(scores, hard=True)[0, 0, 1]
        ).backward()

    report = audit(program)
    assert report.ok and not report.findings


def test_a_tie_that_is_broken_another_way_is_no_finding(audit):
    def last_of_equals(values, dim, keepdim=False):
        if values.dtype == torch.float64:
            return aten.max.dim.redispatch(on_cpu, values, dim, keepdim)
        top, index = aten.max.dim.redispatch(on_cpu, values.flip(dim), dim, keepdim)
        return top, values.shape[dim] - 1 - index

    on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    library = torch.library.Library("aten", "IMPL")
    library.impl("max.dim", last_of_equals, "BackendSelect")
    try:
        report = audit(lambda: torch.ones(40, 3, requires_grad=True).max(1).values.sum().backward())
    finally:
        unregister(library)
    assert [result.status for result in report.results if result.op == "max"] == ["pass"]


def test_attention_whose_dropout_mask_is_hidden_is_judged_without_dropout(audit, monkeypatch):
    # A fused GPU kernel leaves the recording empty.
    monkeypatch.setattr("gradlint.oracle.reference.runs.record", lambda *_: Recording())
    tensors = [torch.randn(2, 2, 8, 16, requires_grad=True) for _ in range(3)]
    report = audit(lambda: nn.functional.scaled_dot_product_attention(*tensors, dropout_p=0.5).sum().backward())
    assert (report.results[0].status, len(report.results[0].gradients)) == ("pass", 3)
    assert "without dropout" in report.results[0].note


def test_a_finding_has_a_cure_and_a_reproducer_and_keeps_values_only_on_request(audit):
    def program():
        norm = nn.LayerNorm(32).bfloat16()
        norm((torch.randn(4096, 32) + 300).bfloat16()).backward(torch.rand(4096, 32).bfloat16())

    findings = audit(program).findings
    if not findings:
        pytest.skip("this torch's bfloat16 layer norm is sound")
    assert (findings[0].cure, findings[0].call.saved) == ("layer_norm", None) and not store.FOLDER.exists()
    saved = audit(program, save_tensors=True).findings[0].call.saved
    assert torch.load(saved, weights_only=True)["input"].shape == (4096, 32)


def test_a_call_with_several_outputs_passes_when_one_is_a_view_that_is_changed_in_place(audit):
    attention, x = nn.MultiheadAttention(16, 2), torch.randn(5, 3, 16)

    def program():
        output, weights = attention(x, x, x)
        (output.relu_().sum() + weights.square().sum()).backward()

    result = audit(program).results[0]
    assert (result.op, result.status, len(result.gradients)) == ("multi_head_attention_forward", "pass", 4)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_is_one_call(audit, kind):
    layer = kind(8, 16, 2, batch_first=True, dropout=0.25)

    def program():
        output, state = layer(torch.randn(3, 5, 8))
        (output.square().sum() + state[0].sum()).backward()

    [result] = [result for result in audit(program).results if result.op == kind.__name__.lower()]
    assert (result.status, len(result.gradients)) == ("pass", 8)
