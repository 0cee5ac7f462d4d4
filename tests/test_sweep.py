"""`check(sweep=...)` finds, from one sound example, the faults that only other inputs show."""

import pytest
import torch
import torch.nn.functional as F

import gradlint
from gradlint.checking.sweep import run
from gradlint.checking.sweep.example import Example
from gradlint.errors import InputError
from tests.oracle.planting import leaf, spoiled

pytestmark = pytest.mark.usefixtures("one_thread")


def scaling(backward):
    """Returns x * weight as a custom Function. `backward` takes grad, x and weight, and returns both gradients."""

    class Scaling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors, ctx.needs_input_grad)

    return Scaling.apply


def sound(grad, x, weight, needed):
    return grad * weight, (grad * x).sum(0)


def drops_the_last_block(grad, x, weight, needed):
    return grad * weight * (torch.arange(len(weight)) < len(weight) // 32 * 32), (grad * x).sum(0)


def takes_the_width_for_the_row_stride(grad, x, weight, needed):
    is_padded = x.stride(1) == 1 and x.stride(0) > x.shape[1]
    return sound(grad, x.as_strided(x.shape, (x.shape[1], 1)) if is_padded else x, weight, needed)


def counts_rows_in_16_bits(grad, x, weight, needed):
    return grad * weight, (grad * x)[: len(x) % 65536].sum(0)


def divides_by_its_input(grad, x, weight, needed):
    return grad * (x * weight) / x, (grad * x).sum(0)


def needs_both_gradients(grad, x, weight, needed):
    return grad * weight, (grad * x).sum(0) * needed[0]


def swept(backward, sweep=True):
    return gradlint.check(scaling(backward), leaf(16, 64), leaf(64, seed=1), reference=torch.mul, sweep=sweep)


def prose(report):
    return " ".join(str(report).split())


def test_a_sound_function_passes_on_every_axis():
    report = swept(sound)
    assert report.ok and not report.findings
    passed = [result for result in report.results if result.status == "pass"]
    axes = {axis for result in passed for axis in result.axes}
    assert {"input0.layout", "grad_output.layout", "values", "special", "requires_grad", "history", "repeat"} <= axes
    assert {1, 33, 4611, 65601} <= {result.params.get("input0.shape[1]") for result in passed}


@pytest.mark.parametrize(
    ("backward", "axis", "cause", "said"),
    [
        (drops_the_last_block, "tile", "zeroed or dropped", "only where input0.shape[1] is not a multiple of 32"),
        (takes_the_width_for_the_row_stride, "layout", None, "padded rows in input0"),
        (counts_rows_in_16_bits, "threshold", None, "input0.shape[0] 65,601"),
        (divides_by_its_input, "special", "NaN from finite values", "zeros"),
        (needs_both_gradients, "requires_grad", "zeroed or dropped", "a gradient for input1 alone"),
    ],
)
def test_a_fault_that_the_example_hides_is_found_and_described(backward, axis, cause, said, monkeypatch):
    monkeypatch.setattr(run, "_LEAST_SEARCH_SECONDS", 0.3)
    report = swept(backward, [axis])
    assert report.results[0].status == "pass" and not report.ok
    assert said in prose(report) and "The smallest failing case has" in prose(report)
    assert cause is None or cause in {finding.cause for finding in report.findings}


def test_a_kernel_that_is_wrong_only_on_transposed_heads_is_found():
    overweight = spoiled(lambda gradient: 2 * gradient, in_float64=False)

    def attention(query):
        has_split_heads = query.transpose(1, 2).is_contiguous() and not query.is_contiguous()
        return (overweight(query) if has_split_heads else query).sin()

    report = gradlint.check(attention, leaf(2, 3, 5, 8), reference=torch.sin, sweep=["layout"])
    assert {finding.axes["query.layout"] for finding in report.findings} == {"head_transposed"}


def test_assert_gradients_raises_with_the_finding_of_the_sweep():
    with pytest.raises(AssertionError, match=r"^the gradient of input1"):
        gradlint.assert_gradients(scaling(needs_both_gradients), leaf(4, 8), leaf(8), sweep="requires_grad")


def test_what_the_function_refuses_is_a_skip_with_one_reason():
    def even_only(x):
        assert x.shape[1] % 2 == 0, f"{x.shape[1]} is odd"
        return x.sin()

    report = gradlint.check(even_only, leaf(6, 16), sweep=["tile"])
    skips = [result for result in report.results if result.status == "skip"]
    assert report.ok and len(skips) > 3
    assert {skip.message for skip in skips} == {"it refuses these inputs (AssertionError: N is odd)"}


def test_a_size_that_cannot_move_is_named_and_the_other_axes_still_run():
    matrix = torch.randn(24, 5, dtype=torch.float64)
    report = gradlint.check(lambda x: x @ matrix.to(x.dtype), leaf(6, 24), sweep=["tile", "layout"])
    assert [result.message.partition(",")[0] for result in report.results if result.status == "skip"] == [
        "x.shape[1] stays 24"
    ]
    assert report.ok and len(report.results) > 20


def test_a_module_is_resized_with_its_attributes_and_is_left_as_it_was():
    norm, x, state = torch.nn.LayerNorm(48), leaf(5, 48), torch.get_rng_state()
    report = gradlint.check(norm, x, sweep=["tile"])
    assert report.ok and 33 in {r.params.get("input.shape[1]") for r in report.results if r.status == "pass"}
    assert norm.normalized_shape == (48,) and norm.weight.shape == (48,) and norm.weight.grad is None and x.grad is None
    assert torch.equal(torch.get_rng_state(), state)


def test_labels_stay_in_range_and_positive_inputs_stay_positive():
    labels = torch.tensor([99, -100, 3, 50, 7, 98])
    report = gradlint.check(
        lambda p, labels: F.nll_loss(p.log(), labels),
        leaf(6, 100).detach().exp().requires_grad_(),
        labels,
        sweep=["tile"],
    )
    assert not report.findings and not any("refuses" in result.message for result in report.results)


def test_offsets_stay_sorted_and_go_on_ending_their_dimension():
    example = Example({"x": leaf(40, 8), "offsets": torch.tensor([0, 7, 30, 40])})
    for rows, groups in (9, 4), (129, 7), (65, 2):
        offsets = example.values("offsets", {40: rows, 4: groups}, torch.Generator())
        assert (offsets[0], offsets[-1], len(offsets)) == (0, rows, groups) and (offsets.diff() >= 0).all()


@pytest.mark.parametrize(("slope_at_zero", "is_sound"), [(1.0, True), (0.0, True), (5.0, False)])
def test_either_side_of_the_references_kink_is_sound_and_nothing_beyond(slope_at_zero, is_sound):
    class Relu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clamp(min=0)

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad * (x > 0) + grad * (x == 0) * slope_at_zero

    report = gradlint.check(Relu.apply, leaf(4, 32), reference=torch.relu, sweep=["special"])
    assert (not report.findings) == is_sound, str(report)


def test_the_higher_order_axes_find_what_torch_gets_wrong_and_pass_the_plain_formula():
    x = torch.tensor([1.5, 0.0, -2.0, 3.0])
    hessians = [torch.func.jacfwd(torch.func.jacfwd(f))(x) for f in (lambda x: x.cumprod(0).sum(), _sum_of_products)]
    for fn, is_wrong in (lambda x: x.cumprod(0).sum(), not torch.allclose(*hessians)), (_sum_of_products, False):
        report = gradlint.check(fn, leaf(4), sweep=["forward_mode", "second_order"])
        assert report.ok != is_wrong, str(report)


def _sum_of_products(x):
    return x[0] * (1 + x[1] * (1 + x[2] * (1 + x[3])))


def test_a_backward_that_cannot_be_differentiated_warns_only_if_that_axis_is_named(monkeypatch):
    def hidden(grad, x, weight, needed):
        return tuple(gradient.detach() for gradient in sound(grad, x, weight, needed))

    monkeypatch.setattr("gradlint.checking.sweep.cases.DEFAULT_AXES", ("second_order",))
    assert not swept(hidden).findings and "once_differentiable" in prose(swept(hidden))
    assert {finding.status for finding in swept(hidden, ["second_order"]).findings} == {"warn"}


def test_a_sweep_that_runs_out_of_time_says_so(monkeypatch):
    monkeypatch.setattr(run, "_MOST_SECONDS", 0.0)
    assert {result.status for result in swept(sound).results[1:]} == {"skip"} and not swept(sound).ok
    assert "does not fit in 0 s" in prose(swept(sound)) and "does not fit" not in prose(swept(sound, ["values"]))


def test_a_fault_of_the_device_is_an_error_and_ends_the_sweep():
    def faulting(x):
        if not x.is_contiguous():
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return x.sin()

    statuses = [result.status for result in gradlint.check(faulting, leaf(4, 8), sweep=["layout"]).results]
    assert set(statuses[statuses.index("error") + 1 :]) == {"skip"}


def test_an_example_that_cannot_be_judged_is_not_hidden_by_other_cases():
    report = gradlint.check(torch.sin, torch.ones(4), sweep=True)
    assert [result.status for result in report.results] == ["skip"] and not report.ok


@pytest.mark.parametrize(("sweep", "message"), [(["layouts"], "did you mean 'layout'"), (3, "must be True, False")])
def test_a_bad_axis_is_refused(sweep, message):
    with pytest.raises(InputError, match=message):
        swept(sound, sweep)
