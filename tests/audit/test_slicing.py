import pytest
import torch
import torch.nn.functional as F

from gradlint.audit.capture.copies import TOO_BIG

aten = torch.ops.aten
LABELS = torch.arange(600) % 90 - 100 * (torch.arange(600) % 90 == 0)

CALLS = {
    "conv2d": (F.conv2d, (64, 3, 12, 12), (64, 3, 3, 3), (64,)),
    "conv_transpose2d": (lambda *given: F.conv_transpose2d(*given, 2), (64, 3, 6, 6), (3, 64, 2, 2), (64,)),
    "embedding_bag": (lambda weight: F.embedding_bag(LABELS.clamp(min=0).view(-1, 2), weight), (90, 500)),
    "cat": (lambda *parts: torch.cat(parts, -2), (30, 40, 50), (30, 20, 50)),
    "transpose": (lambda x: x.transpose(-1, 0), (30, 40, 90)),
    "permute": (lambda x: x.permute(1, -1, 0), (90, 30, 40)),
    "linear": (F.linear, (4, 300, 16), (256, 16), (256,)),
    "addmm": (torch.addmm, (256,), (900, 16), (16, 256)),
    "matmul": (torch.matmul, (3, 300, 8), (8, 300)),
    "mul": (torch.mul, (300, 1, 2), (300, 2)),
    "add_": (lambda x, y: x.clone().add_(y), (300, 300), (300, 300)),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), (8, 128, 10, 10), (128,), (128,)),
    "layer_norm": (lambda x: F.layer_norm(x, (8, 8)), (2000, 8, 8)),
    "group_norm": (lambda x: F.group_norm(x, 2), (500, 4, 8, 8)),
    "softmax": (lambda x: x.softmax(0), (400, 300)),
    "max_pool2d": (lambda x: F.max_pool2d(x, 2), (4, 200, 12, 12)),
    "embedding": (lambda weight: F.embedding(LABELS.clamp(min=0), weight), (90, 200)),
    "scaled_dot_product_attention": (F.scaled_dot_product_attention, *[(2, 200, 8, 16)] * 3),
    "cross_entropy": (lambda x: F.cross_entropy(x, LABELS), (600, 200)),
    "view": (lambda x: x.view(-1, 10), (400, 300)),
}


def program(fn, *shapes):
    output = fn(*(torch.randn(shape, requires_grad=True) for shape in shapes))
    output.backward(torch.randn_like(output))


@pytest.mark.parametrize("op", CALLS)
def test_a_call_too_big_for_the_limit_passes_on_slices(audit, op):
    [result] = [r for r in audit(lambda: program(*CALLS[op]), memory=20).results if r.op == op]
    assert result.status == "pass" and "slices" in result.note
    assert len(result.gradients) == len(CALLS[op]) - 1


@pytest.mark.parametrize("memory", [20, 4096])
@pytest.mark.parametrize(("op", "kernel"), [("conv2d", "convolution_backward"), ("cross_entropy", "nll_loss_backward")])
def test_slices_show_a_fault(audit, planted, op, kernel, memory):
    with planted(getattr(aten, kernel).default, in_float64=True):
        [finding] = audit(lambda: program(*CALLS[op]), memory=memory).findings
    assert finding.op == op and finding.worst_comparison.ratio == pytest.approx(1.05, abs=1e-3)


@pytest.mark.parametrize(
    ("fn", "sides", "kernel", "options"),
    [
        (F.conv2d, (12, 10), (3, 2), {"padding": (1, 0), "dilation": (2, 3)}),
        (F.conv2d, (12, 10), (3, 3), {"padding": "same", "dilation": 2, "groups": 1}),
        (F.conv2d, (12, 10), (2, 3), {"padding": "same"}),
        (F.conv2d, (12, 10), (1, 1), {"padding": 1}),
        (F.conv2d, (12, 10), (3, 3), {"stride": (1, 2)}),
        (F.conv1d, (120,), (4,), {"padding": "valid"}),
        (F.conv3d, (5, 4, 6), (3, 2, 3), {"padding": [1]}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding")
def test_a_few_filters_have_the_reference_that_they_have_among_all(audit, fn, sides, kernel, options):
    report = audit(lambda: program(lambda x, w: fn(x, w, **options), (48, 12, *sides), (24, 12, *kernel)), memory=20)
    assert [(r.status, len(r.gradients), "slices" in r.note) for r in report.results[:1]] == [("pass", 2, True)]


@pytest.mark.parametrize("memory", [20, 4096])
@pytest.mark.parametrize("fn", [F.embedding, F.embedding_bag])
def test_an_embedding_with_a_sparse_gradient_is_checked(audit, fn, memory):
    rows = LABELS.clamp(min=0).view(-1, 2)
    report = audit(lambda: program(lambda weight: fn(rows, weight, sparse=True), (90, 500)), memory=memory)
    assert [(result.status, len(result.gradients)) for result in report.results] == [("pass", 1)]


def test_a_sparse_gradient_is_not_missed_between_slices(audit, planted):
    x = torch.randn(5000, 64, requires_grad=True)
    with planted(aten.tanh_backward.default, False):
        assert [finding.op for finding in audit(lambda: x.tanh()[1234].sum().backward()).findings] == ["tanh"]


def test_a_gradient_of_zeros_is_no_pass(audit, planted):
    x = torch.randn(64, requires_grad=True)
    with planted(aten.tanh_backward.default, False):
        [finding] = audit(lambda: (x.tanh() * 0).sum().backward()).findings
    assert "drawn" in finding.note


def test_a_big_call_that_cannot_be_sliced_is_listed(audit):
    report = audit(lambda: program(lambda x: x.cumsum(0), (500, 500)), memory=1)
    assert [(result.status, result.message) for result in report.results if result.op == "cumsum"] == [
        ("skip", TOO_BIG)
    ]
    assert report.coverage.backward_checked == 0 and not report.ok


def test_a_wrong_formula_is_found_among_many_ties(audit, planted):
    x = torch.randn(8, 64, 32, 32).round().relu().requires_grad_()
    with planted(aten.max_pool2d_with_indices_backward.default, in_float64=True):
        report = audit(lambda: F.max_pool2d(x, 3, 2, 1).backward(torch.randn(8, 64, 16, 16)))
    assert [finding.op for finding in report.findings] == ["max_pool2d"]
    assert audit(lambda: F.max_pool2d(x, 3, 2, 1).backward(torch.randn(8, 64, 16, 16))).results[0].status == "pass"
