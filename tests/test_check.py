import dataclasses
import random
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gradlint
from gradlint.errors import InputError
from tests.oracle.planting import custom, leaf, result, spoiled

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sound_function_passes_at_ratio_one(dtype):
    report = gradlint.check(lambda x, w: F.gelu(x @ w), leaf(9, 33, dtype=dtype), leaf(33, 17, dtype=dtype, seed=1))
    assert report.ok
    assert {g.name: g.ratio for g in report.results[0].gradients} == pytest.approx({"x": 1, "w": 1}, abs=5e-3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("in_float64", "cause"), [(True, "disagrees with its forward"), (False, "scaled")])
def test_a_scaled_gradient_fails_with_its_ratio(dtype, in_float64, cause):
    wrong = spoiled(lambda g: g * 1.05, in_float64=in_float64)
    found = result(lambda x, y: torch.sin(wrong(x)) * y, leaf(8, 40, dtype=dtype), leaf(40, dtype=dtype, seed=1))
    assert (found.status, found.cause) == ("fail", cause)
    assert [g.status for g in found.gradients] == ["fail", "pass"]
    assert found.gradients[0].ratio == pytest.approx(1.05, abs=2e-3)


def test_a_one_percent_scale_shows_through_bfloat16_rounding():
    found = result(
        spoiled(lambda g: (g.float() * 1.011).to(g.dtype), in_float64=False), leaf(4096, dtype=torch.bfloat16)
    )
    assert (found.status, found.gradients[0].test) == ("fail", "slope")


@pytest.mark.parametrize("in_float64", [True, False])
def test_one_small_element_zeroed_is_found(in_float64):
    x, seed = leaf(50, 10, dtype=torch.bfloat16), torch.ones(50, 10)
    seed[7, 3] = 0.005
    wrong = spoiled(lambda g: g.index_put_((torch.tensor(7), torch.tensor(3)), g.new_zeros(())), in_float64=in_float64)
    assert result(wrong, x).status == "fail"
    assert result(wrong, x, grad_output=seed).is_finding


def test_a_small_row_that_is_wrong_beside_large_ones_is_found():
    seed = torch.ones(8, 32)
    seed[2] = 1e-3
    factors = torch.ones(8, 1).index_fill_(0, torch.tensor(2), 0.1)
    wrong = spoiled(lambda g: g * factors.to(g.dtype), in_float64=False)
    found = result(wrong, leaf(8, 32, dtype=torch.bfloat16), grad_output=seed)
    assert (found.status, found.gradients[0].test) == ("fail", "row")


def test_a_custom_backward_that_sums_in_half_precision_fails():
    class Repeat(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.repeat(1500, 1)

        @staticmethod
        def backward(ctx, g):
            total = torch.zeros_like(g[0])
            for row in g:
                total += row
            return total

    found = result(Repeat.apply, leaf(8, dtype=torch.bfloat16), grad_output=torch.ones(1500, 8))
    assert (found.status, found.cause) == ("fail", "low-precision sum")
    assert found.gradients[0].ratio == pytest.approx(256 / 1500)


def test_a_nan_is_counted():
    found = result(spoiled(lambda g: g.index_fill_(0, torch.tensor([1, 2]), torch.nan), in_float64=False), leaf(6))
    assert (found.status, found.cause, found.gradients[0].nan) == ("fail", "NaN from finite values", 2)


def test_a_fault_that_needs_a_layout_is_named_so():
    wrong = spoiled(lambda g: g if g.is_contiguous() else g * 3)
    found = result(wrong, leaf(6, 5), grad_output=torch.randn(5, 6).T)
    assert (found.status, found.cause) == ("fail", "layout-dependent")


def test_a_fault_that_comes_and_goes_is_named_so():
    calls = iter(range(100))
    found = result(spoiled(lambda g: g * 2 if next(calls) == 0 else g), leaf(30))
    assert (found.status, found.cause) == ("fail", "varies between runs")


def test_tensors_reach_the_function_as_given():
    seen = []
    x = leaf(6, 20, dtype=torch.float16)[:, 1::3].T

    def fn(x):
        seen.append((x.dtype, x.stride(), x.storage_offset()))
        return x * x

    assert gradlint.check(fn, x).ok
    assert seen[0] == (torch.float16, x.stride(), 1)


def llama_norm(x):
    wide = x.float()
    return (wide * wide.pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt()).to(x.dtype)


def autocast_matmul(x):
    with torch.autocast("cpu", torch.bfloat16):
        return (x @ x.T).float()


@dataclasses.dataclass
class Pair:
    values: torch.Tensor
    count: int


CAPTURED = torch.randn(24, 5, generator=torch.Generator().manual_seed(3))
SOUND = {
    "casts": llama_norm,
    "factories": lambda x: x * torch.arange(24, dtype=torch.float32).cos().to(x.dtype) + torch.ones(24).to(x),
    "kinks": lambda x: F.hardtanh(x.relu()) + (x * 0).abs(),
    "ties": lambda x: x.sign().mul(2).add(x * 0).amax(-1) + x.amax(-1),
    "cancels": lambda x: x.softmax(-1).sum(-1) + x.sum(-1),
    "in place": lambda x: x.mul_(2).relu_(),
    "dropout": lambda x: F.dropout(x, 0.5) * torch.rand_like(x),
    "python random": lambda x: x * random.random() * float(numpy.random.rand()),
    "several outputs": lambda x: {"sorted": x.sort(-1).values.sum(-1), "pair": Pair(x.exp(), 3), "at": x.argmax()},
    "finfo": lambda x: x.masked_fill(torch.arange(24) > 9, torch.finfo(x.dtype).min).softmax(-1),
    "checkpoint": lambda x: checkpoint(lambda t: F.dropout(t.sin(), 0.5), x, use_reentrant=False),
    "reentrant": lambda x: checkpoint(lambda t: F.dropout(t.sin(), 0.5), x, use_reentrant=True),
    "captured": lambda x: x @ CAPTURED.to(x.dtype),
    "padding": lambda x: F.embedding(torch.tensor([0, 1, 1, 4]), x, padding_idx=0, scale_grad_by_freq=True),
    "autocast": autocast_matmul,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SOUND)
def test_sound_functions_pass_and_their_faulty_twins_do_not(name, dtype):
    x = leaf(12, 24, dtype=dtype)
    found = result(SOUND[name], x)
    assert found.status == "pass", found.message
    wrong = spoiled(lambda g: g * 1.25, in_float64=False)
    assert result(lambda x: SOUND[name](wrong(x)), x).status == "fail"


def test_a_module_is_judged_by_its_parameters_and_left_as_it_was():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.Dropout(), nn.Flatten())
    x = leaf(4, 3, 8, 8)
    parameters, state = list(model.parameters()), {name: t.clone() for name, t in model.state_dict().items()}
    generators = torch.get_rng_state(), random.getstate()

    found = result(model, x)

    assert found.status == "pass", found.message
    assert [g.name for g in found.gradients] == ["input", "0.weight", "0.bias", "1.weight", "1.bias"]
    assert all(a is b and a.grad is None for a, b in zip(model.parameters(), parameters, strict=True))
    assert all(torch.equal(t, state[name]) for name, t in model.state_dict().items())
    assert x.grad is None and torch.equal(x, leaf(4, 3, 8, 8))
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "make", [lambda: nn.LSTM(16, 8, 2), lambda: nn.GRU(16, 8), lambda: nn.TransformerEncoderLayer(16, 2, 32)]
)
def test_stock_layers_pass(make, dtype):
    torch.manual_seed(0)
    found = result(make().to(dtype), leaf(5, 3, 16, dtype=dtype))
    assert found.status == "pass", found.message


def test_a_kernel_that_cannot_run_in_float64_is_held_to_its_forward_or_a_reference():
    def kernel(x, factor):
        if x.dtype != torch.float32:
            raise TypeError("float32 only")
        return spoiled(lambda g: g * factor)(x).exp()

    assert [result(kernel, leaf(9), factor).status for factor in (1.0, 2.0)] == ["pass", "fail"]
    found = result(kernel, leaf(9), 1.0, derivative=False)
    assert found.status == "skip" and "float32 only" in found.message and "reference=" in found.message
    assert gradlint.check(kernel, leaf(9), 1.0, reference=lambda x, _: x.exp()).ok
    assert result(kernel, leaf(9), 2.0, reference=lambda x, _: x.exp()).gradients[0].ratio == pytest.approx(2)


def test_a_straight_through_gradient_needs_saying_so():
    def rounded(x):
        return x + (x.round() - x).detach()

    assert result(rounded, leaf(20)).cause == "straight-through"
    assert gradlint.check(rounded, leaf(20), derivative=False).ok


def test_a_label_that_requires_a_gradient_does_not_hide_a_wrong_formula():
    wrong, labels = spoiled(lambda g: g * 1.05), torch.tensor([1.0, -1, 1, 1, -1], requires_grad=True)
    found = result(lambda a, b, y: F.cosine_embedding_loss(wrong(a), b, y), leaf(5, 4), leaf(5, 4, seed=1), labels)
    assert found.gradients[0].status == "fail"


@pytest.mark.parametrize(
    ("fn", "x", "why"),
    [
        (torch.sin, torch.ones(3), "requires a gradient"),
        (torch.argmax, leaf(3), "no output depends"),
        (torch.sin, leaf(0), "empty"),
        (lambda x: (-x.abs()).sqrt(), leaf(3), "not finite"),
        (lambda x: x * (x.detach().view(torch.int32) % 7), leaf(30), "reinterprets the bits"),
        (torch.Tensor.to_dense, torch.eye(2).to_sparse().requires_grad_(), "sparse"),
    ],
)
def test_what_cannot_be_judged_says_why_and_is_not_ok(fn, x, why):
    report = gradlint.check(fn, x)
    assert not report.ok
    assert report.results[0].status == "skip" and why in report.results[0].message


def test_grad_output_may_leave_an_output_out():
    wrong = spoiled(lambda g: g * 2)

    def both(x):
        return x.sin(), wrong(x)

    assert gradlint.check(both, leaf(5), grad_output=(torch.ones(5), None)).ok
    assert not gradlint.check(both, leaf(5), grad_output=(None, torch.ones(5))).ok
    with pytest.raises(InputError, match=r"shape \(4,\)"):
        gradlint.check(torch.sin, leaf(5), grad_output=torch.ones(4))


def test_a_slice_written_in_place_from_an_expanded_input_passes():
    assert gradlint.check(lambda x: F.pad(x, (1, 2), "circular"), leaf(1, 3, 7).expand(4, 3, 7)).ok


def test_zeros_that_a_rounded_intermediate_leaves_are_no_finding():
    def rounded_sum(g):
        return (g * 3).to(g.dtype) - (g * 3).to(g.dtype).roll(1)

    class Differenced(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 3 * (x - x.roll(-1)))
        backward = staticmethod(lambda ctx, g: rounded_sum(g))

    x, seed = leaf(50_000, dtype=torch.bfloat16), leaf(50_000, dtype=torch.bfloat16, seed=1).detach()
    assert ((rounded_sum(seed) == 0) & (seed != seed.roll(1))).any()
    assert gradlint.check(Differenced.apply, x, grad_output=seed, reference=lambda x: 3 * (x - x.roll(-1))).ok


def test_a_gradient_that_autograd_knows_to_be_zero_passes():
    assert gradlint.check(torch.sgn, leaf(5)).ok


def test_one_tensor_passed_twice_is_one_tensor():
    x = leaf(5)
    found = result(
        lambda a, b: a * b if a is b else a + b, x, x, grad_output=torch.ones(5), reference=lambda a, b: a**2
    )
    assert found.status == "pass" and len(found.gradients) == 1


def test_complex_inputs_and_no_grad():
    with torch.no_grad():
        assert gradlint.check(torch.fft.fft, torch.randn(8, dtype=torch.complex64, requires_grad=True)).ok


def test_a_compiled_function_is_judged_compiled_against_eager():
    def backend(graph, inputs):
        return lambda *tensors: graph(*map(spoiled(lambda g: g * 2), tensors))

    found = result(torch.compile(lambda x: x.sin() * 2, backend=backend, fullgraph=True), leaf(7))
    assert (found.status, found.cause) == ("fail", "compiled only")
    assert gradlint.check(torch.compile(lambda x: x.cos() * 2, backend="aot_eager", fullgraph=True), leaf(7)).ok


def test_assert_gradients_raises_with_the_table():
    assert gradlint.assert_gradients(torch.sin, leaf(4)).ok
    with pytest.raises(AssertionError, match=r"(?s)gradient of x is 3 times.*ratio"):
        gradlint.assert_gradients(lambda x: spoiled(lambda g: g * 3)(x), leaf(4))


def test_a_nan_that_float64_shares_never_passes():
    x = leaf(8, 16).detach().index_fill(0, torch.tensor(0), 0).requires_grad_()
    found = result(custom(lambda x: x.norm(dim=-1), lambda g, x: g[:, None] * x / x.norm(dim=-1, keepdim=True)), x)
    assert (found.status, found.gradients[0].nan) == ("fail", 16)
    found = result(lambda x: torch.where(x > 0, x.sqrt(), 0), leaf(40))
    assert found.status == "skip" and "NaN, in float64 too" in found.message


@pytest.mark.parametrize("size", [1e-4, 1e-7])
@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (0, "fail"), (2, "fail")])
def test_a_small_parameter_is_judged_beside_large_inputs(size, factor, status):
    layer_scale = custom(lambda x, h, s: x + h * s, lambda g, x, h, s: (g, None, factor * (g * h).sum(0)))
    scale = torch.full((256,), size, requires_grad=True)
    assert result(layer_scale, leaf(256, 256), leaf(256, 256, seed=1).detach(), scale).status == status


def test_one_element_in_a_million_is_found_by_differences():
    assert not gradlint.check(spoiled(lambda g: g.index_fill_(0, torch.tensor(77), 0)), leaf(1_000_000)).ok


def test_a_forward_that_narrows_inside_is_held_to_that_precision():
    def product(a, b):
        return (a.bfloat16() @ b.bfloat16()).float()

    a, b = leaf(32, 32), leaf(32, 32, seed=1)
    assert gradlint.check(product, a, b, reference=torch.mm).ok
    assert not gradlint.check(lambda a, b: product(spoiled(lambda g: g * 1.05)(a), b), a, b, reference=torch.mm).ok
    assert not gradlint.check(spoiled(lambda g: g.bfloat16().float()), a, reference=torch.clone).ok


def test_tf32_in_an_rnn_is_allowed_only_under_its_flag(monkeypatch):
    class Shortened(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm) and args[0].dtype == torch.float32:
                args = [operand.half().float() for operand in args]  # as many bits as TF32
            return op(*args, **(kwargs or {}))

    def gru(x):
        with Shortened():
            return layer(x)[0]

    torch.manual_seed(0)
    layer = nn.GRU(16, 8)
    assert result(gru, leaf(5, 3, 16)).is_finding
    monkeypatch.setattr("gradlint.device.arithmetic.tf32_enabled", lambda device, kind: kind == "rnn")
    assert result(gru, leaf(5, 3, 16)).status == "pass"


def test_a_reference_that_does_not_use_a_parameter_is_no_verdict():
    layer = nn.Linear(4, 3)
    weight = layer.weight
    found = result(layer, leaf(5, 4), reference=lambda x: x @ weight.T + layer.bias)
    assert found.status == "skip" and "does not depend on weight" in found.message


def test_a_captured_workspace_is_written_and_read_back():
    workspace = torch.zeros(9)
    assert gradlint.check(custom(lambda x: torch.mul(x, x, out=workspace) + 0, lambda g, x: 2 * g * x), leaf(9)).ok


def test_bound_tensors_and_module_arguments_are_judged_and_captured_ones_are_named():
    layer, wrong = nn.Linear(4, 3), spoiled(lambda g: 3 * g)
    found = result(partial(lambda x, weight: x * wrong(weight), weight=leaf(4, seed=1)), leaf(4))
    assert {g.name: g.status for g in found.gradients} == {"x": "pass", "weight": "fail"}
    assert [g.name for g in result(lambda m, x: m(x), layer, leaf(2, 4)).gradients] == ["m.weight", "m.bias", "x"]
    stack = nn.Sequential(nn.Conv1d(2, 3, 1), nn.LayerNorm(4), layer)
    found = result(lambda x: stack(x), leaf(5, 2, 4))
    assert (found.status, len(found.gradients), found.gradients[1].name) == ("pass", 7, "stack.0.weight")
    weight = layer.weight
    found = result(lambda x: x @ weight, leaf(5, 3))
    assert found.status == "pass" and "captures 1 more" in found.note


def test_a_half_precision_mask_does_not_loosen_a_float32_budget():
    wrong = spoiled(lambda g: g * 1.005, in_float64=False)
    assert not gradlint.check(lambda x, mask: wrong(x) * mask, leaf(50), torch.ones(50, dtype=torch.bfloat16)).ok


def test_attributes_that_a_forward_sets_are_put_back():
    layer = prune.l1_unstructured(nn.Linear(6, 4), "weight", 0.5)
    weight = layer.weight
    assert gradlint.check(layer, leaf(3, 6)).ok
    assert layer.weight is weight


def test_mistakes_in_the_call_are_named():
    with pytest.raises(InputError, match="lazy module"):
        gradlint.check(nn.LazyLinear(3), leaf(2, 4))
    with pytest.raises(InputError, match="names \\['c'\\]"):
        gradlint.check(
            lambda x: {"a": x + 1, "b": x * 2}, leaf(2), grad_output={"a": torch.ones(2), "c": torch.ones(2)}
        )


def test_the_default_device_does_not_reach_the_oracle():
    x = leaf(6)
    with torch.device("meta"):
        assert gradlint.check(torch.sin, x).ok
        assert not gradlint.check(spoiled(lambda g: g * 2), x).ok


def test_an_ideal_run_that_rounding_breaks_excuses_nothing():
    """This backward finds the largest difference by equality with the output."""

    def distances(a, b):
        return torch.cdist(a, b, torch.inf)

    wrong, a, b = spoiled(lambda g: g * 1.02, in_float64=False), leaf(6, 5), leaf(7, 5, seed=1)
    assert gradlint.check(distances, a, b).ok
    assert not gradlint.check(lambda a, b: distances(wrong(a), b), a, b).ok


def test_a_function_that_is_flat_between_many_jumps_passes():
    assert gradlint.check(lambda x: (x * 100).floor(), leaf(2000)).ok


def test_the_manuals_examples_run():
    page = (Path(__file__).parents[1] / "docs/python.md").read_text(encoding="utf-8")
    namespace = {"__name__": __name__}
    for example in re.findall("```python\n(.*?)```", page, re.DOTALL):
        exec(example, namespace)
    assert namespace["report"].results[0].cause == "disagrees with its forward"
    assert namespace["SwiGLU"]().workload().elements == 480


@pytest.mark.parametrize("value", [3.3, 2019.3])
def test_a_constant_channel_through_a_norm_is_no_finding(value):
    x = leaf(30, 4).detach().index_fill(1, torch.tensor(0), value).requires_grad_()
    assert not result(nn.BatchNorm1d(4), x).is_finding
    assert not result(nn.GroupNorm(4, 4), x.T[None].contiguous()).is_finding


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_a_sparse_gradient_is_judged(layer):
    assert gradlint.check(layer(10, 4, sparse=True), torch.tensor([[1, 2, 2]])).ok


@pytest.mark.parametrize("fill", [0.0, 1.0])
@pytest.mark.parametrize("trained", [True, False])
def test_a_weight_that_is_constant_does_not_hide_a_wrong_backward(fill, trained):
    """Each backward is right only while the weight is `fill`."""

    class Scale(nn.Module):
        def __init__(self, backward):
            super().__init__()
            self.weight = nn.Parameter(torch.full((16,), fill), requires_grad=trained)
            self.scale = custom(lambda x, w: x * (1 - fill + w), backward)

        def forward(self, x):
            return self.scale(x, self.weight)

    found = result(Scale(lambda g, x, w: (g, (g * x).sum(0))), leaf(8, 16))
    assert found.status == "fail" and found.message.startswith("with other values in weight")
    sound = Scale(lambda g, x, w: (g * (1 - fill + w), (g * x).sum(0)))
    assert result(sound, leaf(8, 16)).status == "pass" and (sound.weight == fill).all()


def test_other_values_that_the_function_refuses_leave_a_note():
    def only_ones(x):
        assert x.dtype == torch.float64 or (x == 1).all()
        return x.sin()

    found = result(only_ones, torch.ones(5, requires_grad=True))
    assert found.status == "pass" and "other values were not judged" in found.note


def test_a_loss_that_ignores_its_grad_output_fails_in_bfloat16():
    found = result(custom(torch.sum, lambda g, x: torch.ones_like(x)), leaf(3, dtype=torch.bfloat16))
    assert found.status == "fail" and abs(found.gradients[0].ratio - 1) > 0.25


def test_a_module_may_set_requires_grad_in_its_forward():
    class Adapter(nn.Linear):
        def forward(self, x):
            self.weight.requires_grad = True
            return super().forward(x)

    assert gradlint.check(Adapter(4, 3), leaf(2, 4)).ok


def test_a_graph_of_60_000_nodes_is_judged():
    script = """
import torch, gradlint
def chain(x):
    for _ in range(60_000):
        x = x.neg()
    return x
assert gradlint.check(chain, torch.randn(4, requires_grad=True)).ok
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_pass_says_how_much_it_saw():
    x = leaf(100).detach().index_fill(0, torch.arange(25), 100).requires_grad_()
    found = result(lambda x: x.exp(), x, reference=torch.exp)
    assert found.status == "pass"
    assert (found.gradients[0].examined, found.gradients[0].resolution) == (0.75, pytest.approx(2**-15))


def test_the_modules_of_a_bound_method_are_judged():
    class Trainer:
        def __init__(self):
            self.model = torch.nn.Linear(8, 4)

        def loss(self, x):
            return self.model(x).square()

    judged = result(Trainer().loss, leaf(5, 8)).gradients
    assert [gradient.name for gradient in judged] == ["x", "model.weight", "model.bias"]
