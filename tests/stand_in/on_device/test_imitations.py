"""Each profile computes and refuses as its sources say. Nothing here uses gradlint."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.stand_in.on_device.common import DEVICE, PROFILE, drawn, errors, gradients, only_on

FUSED_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
FUSED_ATTENTION += [SDPBackend.CUDNN_ATTENTION] if PROFILE == "h100" else []


@contextmanager
def switched(switches, name, value):
    before = getattr(switches, name)
    setattr(switches, name, value)
    try:
        yield
    finally:
        setattr(switches, name, before)


def lstm(input, hidden, cell, *weights):
    return torch.lstm(input, (hidden, cell), weights, True, 1, 0.0, True, False, False)[0]


def lstm_inputs():
    shapes = [(3, 2, 5), (1, 2, 4), (1, 2, 4), (16, 5), (16, 4), (16,), (16,)]
    return [drawn(*shape, seed=seed) / 2 for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize(
    ("switches", "fn", "inputs"),
    [
        (torch.backends.cuda.matmul, torch.mm, [drawn(9, 40), drawn(40, 7)]),
        (torch.backends.cudnn, F.conv1d, [drawn(2, 8, 20), drawn(4, 8, 3)]),
        (torch.backends.cudnn, lstm, lstm_inputs()),
    ],
)
def test_only_the_h100_has_tf32_and_only_under_its_switch(switches, fn, inputs, allowed):
    least, most = (2e-5, 2e-3) if allowed and PROFILE == "h100" else (0, 1e-6)
    with switched(switches, "allow_tf32", allowed):
        assert all(least < error < most for error in errors(fn, *inputs))


@only_on("h100")
def test_a_split_sum_can_overflow_unless_reduced_precision_reduction_is_off():
    left = torch.full((1, 1024), 200.0, dtype=torch.float16, device=DEVICE)
    right = torch.ones(1024, 1, dtype=torch.float16, device=DEVICE)
    right[512:] = -1
    assert (left @ right).isinf()
    with switched(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False):
        assert left @ right == 0


@only_on("mi250")
def test_a_float16_product_flushes_forward_and_truncates_to_bfloat16_backward(monkeypatch):
    def through_identity(value):
        tensor = torch.full((1, 1), value, dtype=torch.float16, device=DEVICE)
        output, gradient = gradients(lambda input: input @ torch.ones_like(tensor), [tensor], tensor)
        return output.item(), gradient.item()

    assert through_identity(2**-20) == (0, 2**-20)
    assert through_identity(1 + 7 / 1024) == (1 + 7 / 1024, 1)
    monkeypatch.setenv("ROCBLAS_INTERNAL_FP16_ALT_IMPL", "0")
    assert through_identity(2**-20) == (0, 0)


@only_on("h100", "mi250")
def test_atomic_adds_come_in_another_order_each_time():
    index, source = torch.zeros(1000, dtype=torch.int64, device=DEVICE), drawn(1000, dtype=torch.float16).to(DEVICE)
    assert len({source.new_zeros(1).index_add(0, index, source).item() for _ in range(5)}) > 1


@only_on("h100", "mi250")
@pytest.mark.parametrize("backend", FUSED_ATTENTION, ids=lambda backend: backend.name)
def test_fused_attention_is_right_but_for_rounding_its_probabilities(backend):
    def with_kernel(backend):
        return sdpa_kernel(backend)(lambda *tensors: F.scaled_dot_product_attention(*tensors, is_causal=True))

    inputs = [drawn(2, 2, 32, 16, dtype=torch.bfloat16, seed=seed) for seed in range(3)]
    fused = errors(with_kernel(backend), *inputs, exact_fn=with_kernel(SDPBackend.MATH))
    rounded_once = errors(with_kernel(SDPBackend.MATH), *inputs)
    assert all(once < error < 3 * once for error, once in zip(fused, rounded_once, strict=True))


@only_on("h100", "mi250")
def test_flash_attention_refuses_float32():
    ones = torch.ones(1, 1, 4, 8, device=DEVICE)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="No available kernel"):
        F.scaled_dot_product_attention(ones, ones, ones)


@only_on("h100", "mi250")
def test_layer_norm_sums_its_bias_gradient_in_float32():
    rows = torch.ones(4096, 2, dtype=torch.bfloat16, device=DEVICE)
    *_, gradient = gradients(lambda weight, bias: F.layer_norm(rows, [2], weight, bias), [rows[0], rows[0]], rows)
    assert gradient.tolist() == [4096, 4096]


@only_on("h100", "mi250")
@pytest.mark.parametrize(("position", "message"), [(1, "hx is not contiguous"), (3, "view size is not compatible")])
def test_the_fused_lstm_refuses_strided_states_and_weights(position, message):
    inputs = [tensor.to(DEVICE) for tensor in lstm_inputs()]
    inputs[position] = inputs[position].mT.contiguous().mT
    with pytest.raises(RuntimeError, match=message):
        lstm(*inputs)


@pytest.mark.parametrize(("optimizer", "message"), [(torch.optim.Adam, "and layout"), (torch.optim.SGD, "fast_path")])
def test_a_fused_optimizer_refuses_a_gradient_that_is_laid_out_unlike_its_parameter(optimizer, message):
    parameter = torch.ones(2, 3, device=DEVICE, requires_grad=True)
    parameter.grad = torch.ones(3, 2, device=DEVICE).T
    with pytest.raises(RuntimeError, match=message):
        optimizer([parameter], fused=True).step()


@only_on("apple")
def test_the_apple_gpu_lacks_float64_and_some_ops():
    with pytest.raises(TypeError, match="doesn't support float64"):
        torch.ones(2, device=DEVICE).double()
    with pytest.raises(NotImplementedError, match="PYTORCH_ENABLE_MPS_FALLBACK"):
        F.adaptive_max_pool3d(torch.ones(1, 1, 4, 4, 4, device=DEVICE), 2)
