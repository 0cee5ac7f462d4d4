from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.audit_spoiling import FAULTS, Spoiling
from gradlint.audit.capture.copies import TOO_BIG

aten = torch.ops.aten
LABELS = torch.arange(600) % 90 - 100 * (torch.arange(600) % 90 == 0)
ROWS = LABELS.clamp(min=0)
ENDS = torch.tensor([100, 100, 333, 600], dtype=torch.int32)
attention = F.scaled_dot_product_attention

# Each has a function and the shapes of its inputs. Its name starts with that of the op.
CALLS = {
    "conv2d": (F.conv2d, (64, 6, 12, 12), (40, 6, 3, 3), (40,)),
    "conv2d grouped": (partial(F.conv2d, groups=16), (32, 32, 12, 12), (48, 2, 3, 3), (48,)),
    "conv_transpose2d": (lambda *given: F.conv_transpose2d(*given, 2), (64, 5, 6, 6), (5, 64, 2, 2), (64,)),
    "linear": (F.linear, (4, 300, 48), (256, 48), (256,)),
    "addmm": (torch.addmm, (256,), (900, 40), (40, 256)),
    "matmul": (torch.matmul, (3, 300, 40), (40, 300)),
    "bmm": (torch.bmm, (3, 300, 40), (3, 40, 300)),
    "_grouped_mm": (lambda left, right: torch._grouped_mm(left, right, offs=ENDS), (600, 64), (4, 64, 128)),
    "embedding": (lambda weight: F.embedding(ROWS, weight), (90, 200)),
    "embedding_bag": (lambda weight: F.embedding_bag(ROWS.view(-1, 2), weight), (90, 500)),
    "cat": (lambda *parts: torch.cat(parts, -2), (30, 40, 50), (30, 20, 50)),
    "transpose": (lambda x: x.transpose(-1, 0), (40, 40, 90)),
    "getitem": (lambda x: x[:, :-1], (2, 300, 200)),
    "chunk": (lambda x: x.chunk(3, -1), (400, 300)),
    "view": (lambda x: x.view(-1, 10), (400, 300)),
    "expand": (lambda x: x.expand(8, 3, 100, 60), (8, 1, 100, 60)),
    "mul": (torch.mul, (300, 300), (300,)),
    "mul broadcast": (torch.mul, (300, 1, 2), (300, 2)),
    "add_": (lambda x, y: x.clone().add_(y), (300, 300), (300, 300)),
    "mean": (lambda x: x.mean(-1, keepdim=True), (400, 400)),
    "mean of all": (torch.mean, (400, 400)),
    "dropout": (partial(F.dropout, p=0.3), (400, 300)),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), (8, 128, 10, 10), (128,), (128,)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (8, 8), w, b), (2000, 8, 8), (8, 8), (8, 8)),
    "rms_norm": (lambda x, w: F.rms_norm(x, (300,), w), (300, 300), (300,)),
    "group_norm": (lambda x, w: F.group_norm(x, 16, w), (40, 64, 8, 8), (64,)),
    "softmax": (lambda x: x.softmax(0), (400, 300)),
    "max_pool2d": (lambda x: F.max_pool2d(x, 2), (4, 200, 12, 12)),
    "scaled_dot_product_attention": (attention, *[(2, 200, 8, 16)] * 3),
    "scaled_dot_product_attention bias": (attention, *[(2, 8, 64, 16)] * 3, (1, 8, 64, 64)),
    "cross_entropy": (lambda x: F.cross_entropy(x, LABELS, torch.linspace(1, 2, 200)), (600, 200)),
    "mse_loss": (F.mse_loss, (300, 300), (300, 300)),
    "linear to one value": (F.linear, (2000, 64), (1, 64), (1,)),
    "mse_loss weighted": (lambda x: F.mse_loss(x, x.detach().cos(), weight=x.detach().abs()), (300, 300)),
    "sum by dims": (lambda x: x.sum((0, 1), keepdim=True), (400, 400)),
    "fft_rfft": (torch.fft.rfft, (400, 300)),
}
if not hasattr(torch.nn.functional, "grouped_mm"):
    del CALLS["_grouped_mm"], CALLS["mse_loss weighted"]


def program(fn, *shapes, steps=1, dtype=torch.float32):
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    optimizer = torch.optim.SGD(inputs, lr=0.0)
    for _ in range(steps):
        outputs = fn(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])
        optimizer.step()


def spoiled_program(spoiling, *arguments, **options):
    with spoiling:
        program(*arguments, **options)


def result_of(name, report):
    [result] = [result for result in report.results if result.op == name.split()[0]]
    return result


# In 8 MiB each call is copied whole and judged in pieces. In 1 MiB most are copied in shares, over several steps.
@pytest.mark.parametrize(("memory", "steps"), [(8, 1), (1, 40)])
@pytest.mark.parametrize("name", CALLS)
def test_every_element_of_every_gradient_of_a_large_call_is_judged(audit, name, memory, steps):
    if name.startswith("conv") or name in ("scaled_dot_product_attention bias", "group_norm"):
        memory = max(memory, 3)  # One image, head or group must fit.
    result = result_of(name, audit(lambda: program(*CALLS[name], steps=steps), memory=memory, budget=1e6))
    assert result.status == "pass", result.message
    assert [gradient.examined for gradient in result.gradients] == [1.0] * (len(CALLS[name]) - 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["conv2d", "linear", "bmm", "layer_norm", "embedding", "cross_entropy", "mul"])
def test_a_fault_in_any_part_of_any_gradient_is_found(audit, name, fault, dtype):
    fn, *shapes = CALLS[name]
    if (name, dtype) == ("cross_entropy", torch.bfloat16):
        fn = partial(F.cross_entropy, target=LABELS)
    for shape in set(shapes):
        spoiling = Spoiling({name: FAULTS[fault]}, lambda gradient, shape=shape: gradient.shape == shape)
        report = audit(partial(spoiled_program, spoiling, fn, *shapes, dtype=dtype), memory=8)
        assert result_of(name, report).status == "fail", shape


SHARED = {
    "mul": lambda: (torch.mul, (400, 400), ()),
    "matmul": lambda: (torch.matmul, (1000, 200), (200,)),
    "prelu": lambda: (F.prelu, (400, 400), (1,)),
    "lstm": lambda: (partial(first_output, nn.LSTM(32, 32), 1), (8, 400, 32)),
    "multi_head_attention_forward": lambda: (
        partial(first_output, nn.MultiheadAttention(32, 2, 0.1), 3),
        (16, 200, 32),
    ),
}


def first_output(module, roles, x):
    return module(*[x] * roles)[0]


@pytest.mark.parametrize("name", SHARED)
def test_the_gradient_of_an_input_that_all_chunks_share_is_judged(audit, name):
    fn, *shapes = SHARED[name]()
    sound = result_of(name, audit(lambda: program(fn, *shapes), memory=16))
    assert sound.status == "pass" and len(sound.gradients) >= 2, sound.message
    if name != "multi_head_attention_forward":  # That is judged on another run, without its dropout.
        spoiling = Spoiling({name: FAULTS["scale"]}, lambda gradient: gradient.shape != shapes[0])
        assert result_of(name, audit(lambda: spoiled_program(spoiling, fn, *shapes), memory=16)).status == "fail"


def first_rows_doubled(gradient):
    gradient[:8] *= 2


@pytest.mark.parametrize("first_loss", [lambda y, x: (y * 0).sum(), lambda y, x: (y.detach() * x).sum()])
def test_a_share_that_got_no_gradient_has_another_turn(audit, first_loss):
    x = nn.Parameter(torch.randn(400, 400))
    optimizer = torch.optim.SGD([x], lr=0.0)

    def train():
        for step in range(60):
            with Spoiling({"tanh": first_rows_doubled}):
                y = x.tanh()
            y.backward(torch.ones_like(y)) if step else first_loss(y, x).backward()
            optimizer.step()
            optimizer.zero_grad()

    report = audit(train, memory=1, budget=1e6, ignore=["untrained-weights"])
    assert [finding.op for finding in report.findings] == ["tanh"]


def test_batches_of_different_lengths_go_on_with_each_others_shares(audit):
    layer = nn.Linear(4, 300)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.0)

    def train():
        for length in range(150, 190):
            layer(torch.randn(length, 4)).tanh().backward(torch.randn(length, 300))
            optimizer.step()
            optimizer.zero_grad()

    report = audit(train, memory=1, budget=1e6)
    assert report.ok and report.coverage.checked_steps < 20


def test_a_call_that_cannot_be_judged_is_not_excused_by_a_smaller_one_on_its_line(audit):
    weights = [nn.Parameter(torch.randn(size, size)) for size in (4, 400)]
    report = audit(lambda: sum(weight.flip(0, 1).square().sum() for weight in weights).backward(), memory=8)
    assert not report.ok and report.coverage.judged_weights < report.coverage.weights


def test_an_operand_may_change_once_autocast_has_cast_it(audit):
    def residual(x, weight):
        x = x * 1
        with torch.autocast("cpu", torch.bfloat16):
            x += F.linear(x, weight)
        return x

    assert audit(lambda: program(residual, (600, 100), (100, 100)), memory=8).ok


def test_one_wrong_element_of_a_large_product_is_found_and_placed(audit):
    def one_element(gradient):
        gradient[777, 13] *= 1.01

    spoiling = Spoiling({"linear": one_element}, lambda gradient: gradient.shape == (1200, 48))
    [finding] = audit(lambda: spoiled_program(spoiling, F.linear, (1200, 48), (256, 48)), memory=8).findings
    assert finding.op == "linear" and "worst block" in finding.message


def test_a_finding_in_a_call_that_fits_has_the_figures_and_the_cause_of_the_whole(audit, planted):
    with planted(aten.tanh_backward.default, in_float64=False):
        [finding] = audit(lambda: program(torch.tanh, (1500, 500))).findings
    assert finding.cause == "scaled" and finding.call and "dimension" not in finding.message


def test_a_run_that_ends_before_all_shares_had_their_turn_is_not_ok(audit):
    report = audit(lambda: program(torch.tanh, (400, 400)), memory=1)
    assert "1 of its 16 shares" in result_of("tanh", report).message and not report.ok


def test_grouped_heads_and_a_causal_mask_are_judged_a_few_queries_at_a_time(audit, monkeypatch):
    monkeypatch.setattr("gradlint.op_rules.formulas._BLOCK_SCORES", 1000)
    monkeypatch.setattr("gradlint.op_rules.formulas._MOST_KEPT_SCORES", 1000)
    grouped = {"enable_gqa": True} if "enable_gqa" in attention.__doc__ else {}
    shapes = [(1, 8 if grouped else 2, 200, 16), (1, 2, 200, 16), (1, 2, 200, 16)]
    report = audit(lambda: program(partial(attention, is_causal=True, **grouped), *shapes), memory=8)
    assert len(result_of("scaled_dot_product_attention", report).gradients) == 3 and report.ok


@pytest.mark.parametrize("memory", [8, 4096])
@pytest.mark.parametrize("fn", [F.embedding, F.embedding_bag])
def test_an_embedding_with_a_sparse_gradient_is_checked(audit, fn, memory):
    def sparse():
        fn(ROWS.view(-1, 2), torch.randn(90, 500, requires_grad=True), sparse=True).square().sum().backward()

    assert len(result_of(fn.__name__, audit(sparse, memory=memory)).gradients) == 1


def test_a_gradient_of_zeros_is_no_pass(audit, planted):
    x = torch.randn(64, requires_grad=True)
    with planted(aten.tanh_backward.default, False):
        [finding] = audit(lambda: (x.tanh() * 0).sum().backward()).findings
    assert "drawn" in finding.note


@pytest.mark.parametrize("fn", [lambda x: x.flip(0, 1), lambda x: x.triu(100)])
def test_a_large_call_that_does_not_split_is_listed_and_is_no_finding(audit, fn):
    report = audit(lambda: program(fn, (400, 400)), memory=8)
    [skipped] = [result for result in report.results if result.op in ("flip", "triu")]
    assert skipped.status == "skip" and skipped.message.startswith(TOO_BIG[:36])
    assert not report.findings and not report.ok


def test_a_wrong_formula_is_found_among_many_ties(audit, planted):
    x = torch.randn(8, 64, 32, 32).round().relu().requires_grad_()
    with planted(aten.max_pool2d_with_indices_backward.default, in_float64=True):
        report = audit(lambda: F.max_pool2d(x, 3, 2, 1).backward(torch.randn(8, 64, 16, 16)))
    assert [finding.op for finding in report.findings] == ["max_pool2d"]
    assert audit(lambda: F.max_pool2d(x, 3, 2, 1).backward(torch.randn(8, 64, 16, 16))).results[0].status == "pass"
