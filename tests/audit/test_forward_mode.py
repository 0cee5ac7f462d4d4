"""A tangent in training is judged, or else the audit is not complete."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import gradlint

pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.filterwarnings("ignore:.*torch.jit.script")]


def tanh_with_tangent_times(factor):
    class Tanh(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            return x.tanh()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(output)
            ctx.save_for_forward(output)

        @staticmethod
        def backward(ctx, grad):
            return grad * (1 - ctx.saved_tensors[0] ** 2)

        @staticmethod
        def jvp(ctx, tangent):
            return factor * tangent * (1 - ctx.saved_tensors[0] ** 2)

    return Tanh.apply


def by_jvp(model, x, v):
    return torch.func.jvp(model, (x,), (v,))


def by_duals(model, x, v):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, v)))


def without_grad(model, x, v):
    with torch.no_grad():
        tangent = by_jvp(model, x, v)[1]
    return model(x), tangent


def by_jacfwd(model, x, v):
    with torch.no_grad():
        tangent = torch.vmap(torch.func.jacfwd(model))(x).sum(-1)
    return model(x), tangent


def audited(derive, activation, *, detach=True, steps=3, first_step=0):
    torch.manual_seed(0)
    first, last = nn.Linear(4, 16), nn.Linear(16, 4)
    weights = [*first.parameters(), *last.parameters()]
    optimizer = torch.optim.SGD(weights, 0.01)

    def model(x):
        return last(activation(first(x)))

    with gradlint.watch(save=False, budget=1000) as watcher:
        for step in range(steps):
            x, v = torch.randn(2, 8, 4)
            output, tangent = derive(model, x, v) if step >= first_step else (model(x), v)
            optimizer.zero_grad()
            (output - v + (tangent.detach() if detach else tangent)).square().mean().backward()
            optimizer.step()
    return watcher.report


def statuses(report):
    return {result.op: result.status for result in report.results}


WAYS = [by_jvp, by_duals, without_grad, by_jacfwd]


@pytest.mark.parametrize("derive", WAYS)
def test_a_wrong_jvp_is_found(derive):
    report = audited(derive, tanh_with_tangent_times(1.4))
    assert [(result.op, result.cause) for result in report.findings] == [("Tanh (tangent)", "scaled")]


@pytest.mark.parametrize("activation", [tanh_with_tangent_times(1.0), nn.ReLU(inplace=True)], ids=["custom", "relu"])
@pytest.mark.parametrize("derive", WAYS)
def test_sound_tangents_pass_whole(derive, activation):
    report = audited(derive, activation)
    assert report.ok, (report.coverage, report.findings)
    assert statuses(report)["linear (tangent)"] == statuses(report)["linear"] == "pass"


@pytest.mark.parametrize("derive", [by_jvp, by_duals])
def test_the_gradient_of_a_tangent_is_judged(derive):
    report = audited(derive, torch.tanh, detach=False)
    assert report.ok, (report.coverage, report.findings)
    assert statuses(report)["tanh (gradient of its tangent)"] == "pass"


def test_the_gradient_of_a_norms_tangent_fails_where_torch_is_wrong():
    norm = nn.LayerNorm(16, elementwise_affine=False)
    x, v = torch.randn(2, 3, 16, dtype=torch.float64)
    is_right = torch.autograd.gradcheck(lambda x: by_jvp(norm, x, v)[1], x.requires_grad_(), raise_exception=False)
    found = [result.op for result in audited(by_jvp, norm, detach=False).findings]
    assert found == ([] if is_right else ["layer_norm (gradient of its tangent)"])


def test_attention_is_judged_on_the_backend_that_the_program_chose():
    def attention(x):
        heads = x.view(1, 2, 8, 8)
        with sdpa_kernel(SDPBackend.MATH):
            return nn.functional.scaled_dot_product_attention(heads, heads, heads).reshape(8, 16)

    assert statuses(audited(by_jvp, attention))["scaled_dot_product_attention (tangent)"] == "pass"


def test_nested_tangents_are_listed():
    def nested(model, x, v):
        with torch.no_grad():
            tangent = by_jvp(lambda x: by_jvp(model, x, v)[1], x, v)[1]
        return model(x), tangent

    report = audited(nested, torch.tanh)
    assert not (report.ok or report.findings)
    assert "forward mode" in report.coverage.not_judged


def test_a_tangent_that_begins_between_checked_steps_gets_a_check():
    report = audited(without_grad, tanh_with_tangent_times(1.4), steps=9, first_step=6)
    assert statuses(report)["Tanh (tangent)"] == "fail"


def test_a_tangent_that_no_checked_step_saw_is_listed():
    report = audited(without_grad, torch.tanh, steps=7, first_step=6)
    assert not report.ok
    assert any(result.unjudged and "forward mode at" in result.message for result in report.results)


@pytest.mark.parametrize("derive", WAYS)
def test_watching_changes_no_value(derive):
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU())
    x, v = torch.randn(2, 8, 4)
    plain = derive(model, x, v)
    with gradlint.watch(save=False):
        watched = derive(model, x, v)
    assert all(map(torch.equal, plain, watched))
