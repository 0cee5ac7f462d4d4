import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from gradlint.audit.optimizer import norms


def with_gradients(*dtypes):
    params = []
    for dtype in dtypes or (torch.float32,):
        for shape in ((60, 70), (70,), (), (4, 3, 5, 5)):
            params.append(nn.Parameter(torch.zeros(shape, dtype=dtype)))
            params[-1].grad = torch.randn(shape).to(dtype)
    params[3].grad = params[3].grad.contiguous(memory_format=torch.channels_last)
    return params


@pytest.mark.parametrize("dtypes", [(), (torch.bfloat16,), (torch.float16,), (torch.float32, torch.bfloat16)])
@pytest.mark.parametrize(
    ("clip", "options"),
    [
        (clip_grad_norm_, {"max_norm": 1.0}),
        (clip_grad_norm_, {"max_norm": 1.0, "norm_type": "inf", "foreach": False}),
        (clip_grad_norm_, {"max_norm": float("inf"), "norm_type": 1}),
        (clip_grad_value_, {"clip_value": 0.3}),
    ],
)
def test_sound_clipping_is_one_call_that_passes_with_the_same_bits(audit, clip, options, dtypes):
    ours = with_gradients(*dtypes)
    torch.manual_seed(0)
    clip(plain := with_gradients(*dtypes), **options)
    [result] = audit(lambda: clip(iter(ours), **options)).results
    assert (result.op, result.status) == (clip.__name__, "pass") and "test_clipping.py:" in result.source
    assert all(torch.equal(left.grad, right.grad) for left, right in zip(ours, plain, strict=True))


@pytest.mark.skipif(not hasattr(nn.utils, "get_total_norm"), reason="this torch clips in one function only")
def test_the_two_halves_are_judged_each_by_itself(audit):
    params = with_gradients()
    gradients = [param.grad for param in params]
    results = audit(lambda: nn.utils.clip_grads_with_norm_(params, 1.0, nn.utils.get_total_norm(gradients))).results
    assert [(result.op, result.status, [tensor.name for tensor in result.tensors]) for result in results] == [
        ("get_total_norm", "pass", ["the total norm"]),
        ("clip_grads_with_norm_", "pass", ["the clipped gradient"]),
    ]


@pytest.mark.parametrize("factor", [0.98, 1.02])
def test_a_wrong_norm_is_found(audit, monkeypatch, factor):
    params, right = with_gradients(), torch._foreach_norm
    monkeypatch.setattr(torch, "_foreach_norm", lambda *args, **options: [n * factor for n in right(*args, **options)])
    [finding] = audit(lambda: clip_grad_norm_(params, 1.0, foreach=True)).findings
    assert finding.status == "fail" and finding.message.startswith("the total norm is 2% off")


@pytest.mark.parametrize(
    ("name", "clip"), [("_foreach_mul_", clip_grad_norm_), ("_foreach_clamp_max_", clip_grad_value_)]
)
def test_a_gradient_that_is_left_out_is_found(audit, monkeypatch, name, clip):
    params, right = with_gradients(), getattr(torch, name)
    monkeypatch.setattr(torch, name, lambda tensors, by: right(tensors[:-1], by))
    [finding] = audit(lambda: clip(params, 1.0, foreach=True)).findings
    assert finding.status == "fail" and finding.message.startswith("the clipped gradient")


def test_the_exact_norm_reads_every_element_in_small_pieces():
    tensor = torch.randn(7, 300, 11).permute(2, 0, 1)
    pieces = list(norms._pieces(tensor, 100))
    assert max(piece.numel() for piece in pieces) <= 100
    assert torch.equal(torch.cat([piece.flatten() for piece in pieces]).sort().values, tensor.flatten().sort().values)


@pytest.mark.parametrize(
    ("elements", "ratio", "status"),
    [(30e6, 0.998, "pass"), (100e6, 0.989, "warn"), (100e6, 0.9, "fail"), (1e6, 0.98, "fail"), (30e6, 1.02, "fail")],
)
def test_only_a_long_sum_may_come_out_low(elements, ratio, status):
    exact = norms.ExactNorm([torch.ones(1 << 16)], 2.0)
    exact.longest = int(elements)
    assert exact.verdict(torch.tensor(256 * ratio)).status == status


def test_clipping_after_a_long_accumulation_is_judged(audit):
    def program():
        weight = nn.Parameter(torch.randn(8))
        for _ in range(10):
            weight.sum().backward()
        clip_grad_norm_(weight, 1.0)

    assert [result.status for result in audit(program).results if result.op == "clip_grad_norm_"] == ["pass"]


def test_gradients_that_overflowed_are_a_skip(audit):
    params = with_gradients()
    params[0].grad[3, 3] = torch.inf
    [result] = audit(lambda: clip_grad_norm_(params, 1.0)).results
    assert (result.status, result.message) == ("skip", "its inputs were not finite")


def test_torchs_own_errors_stay(audit):
    def program():
        with pytest.raises(TypeError, match="max_norm"):
            clip_grad_norm_([])
        with pytest.raises(RuntimeError, match="non-finite"):
            clip_grad_norm_(params, 1.0, error_if_nonfinite=True)

    params = with_gradients()
    params[0].grad[0, 0] = torch.nan
    assert not audit(program).findings


def test_without_its_hook_clipping_is_listed_and_recorded_op_by_op(audit, monkeypatch):
    params = with_gradients()
    for module in (nn.utils, nn.utils.clip_grad):
        monkeypatch.setattr(module, "clip_grad_value_", lambda params, limit: params[0].grad.clamp_(-limit, limit))
    results = audit(lambda: (params[0].sum().backward(), nn.utils.clip_grad_value_(params, 1.0))).results
    assert {(result.op, result.status) for result in results} >= {("clip_grad_value_", "skip"), ("clamp_", "pass")}
