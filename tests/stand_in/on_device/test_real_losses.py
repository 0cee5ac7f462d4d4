"""Confirms each loss that false_alarms.py accepts as real, with neither gradlint nor the CPU's backward pass."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.stand_in.on_device.common import DEVICE, drawn, gradients, only_on, relative_error

ONE_ROW_MANY_TIMES = {
    "gather": lambda row, index: gradients(lambda x: x.gather(0, index), [row], row.expand(len(index)))[1],
    "index_select": lambda row, index: gradients(lambda x: x.index_select(0, index), [row], row.expand(len(index)))[1],
    "index_add": lambda row, index: row.index_add(0, index, row.expand(len(index))),
    "scatter_reduce": lambda row, index: row.scatter_reduce(0, index, row.expand(len(index)), "sum"),
}


@only_on("h100", "mi250")
@pytest.mark.parametrize("op", ONE_ROW_MANY_TIMES)
@pytest.mark.parametrize(("dtype", "stall"), [(torch.bfloat16, 256), (torch.float16, 2048)])
def test_a_sum_of_4096_ones_by_atomic_adds_stalls(op, dtype, stall):
    index = torch.zeros(4096, dtype=torch.int64, device=DEVICE)
    assert ONE_ROW_MANY_TIMES[op](torch.ones(1, dtype=dtype, device=DEVICE), index) == stall


@only_on("h100", "mi250")
def test_fused_attention_gives_weight_1_to_each_key_of_a_row_that_is_wholly_finfo_min():
    query, key, value = (drawn(1, 1, length, 8).to(DEVICE) for length in (1, 4, 4))
    mask = torch.full((1, 4), torch.finfo(torch.float32).min, device=DEVICE)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        output, gradient = gradients(lambda v: F.scaled_dot_product_attention(query, key, v, mask), [value], query)
    # The output is the mean of four values, so each should get a quarter of grad_output.
    assert relative_error(output, value.cpu().double().mean(2)) < 1e-6
    assert torch.equal(gradient, query.expand_as(value))


@only_on("apple")
def test_checkpoint_recomputes_dropout_with_another_mask():
    ones = torch.ones(64, device=DEVICE)
    torch.manual_seed(0)
    output, gradient = gradients(lambda input: checkpoint(F.dropout, input, use_reentrant=False), [ones], ones)
    # On ones, the output of dropout is its own derivative.
    assert not torch.equal(gradient, output)
