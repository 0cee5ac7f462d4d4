import pytest
import torch

from gradlint import ops
from gradlint.native.tensor_list import tabulated, tabulated_if_alike


def unscale(grads, inv_scale, found=0.0):
    found_inf, inv_scale = (torch.tensor(value, device=grads[0].device) for value in (found, inv_scale))
    ops.non_finite_check_and_unscale_(grads, found_inf, inv_scale)
    return found_inf.item()


def mixed_list(device):
    with torch.device(device):
        dense = [torch.randn(size).to(dtype) for size in (1, 131, 8193) for dtype in (torch.float32, torch.float16)]
        return [*dense, torch.randn(5, 7).bfloat16().t(), torch.randn(6, 10)[:, 1::3], torch.empty(0), torch.empty(0)]


def test_unscales_a_mixed_list_and_leaves_the_gaps_of_a_view_alone(build):
    grads = mixed_list(build.device)
    base = torch.ones(9, device=build.device)
    expected = [(grad.float() * 0.3).to(grad.dtype) for grad in grads]
    assert unscale([*grads, base[1::2]], 0.3) == 0
    torch.testing.assert_close(grads, expected, rtol=0, atol=0)
    assert (base != 1).tolist() == [False, True] * 4 + [False]


@pytest.mark.parametrize(("value", "place"), [(torch.inf, 0), (-torch.inf, -1), (torch.nan, -1)])
def test_finds_a_non_finite_value_in_any_tensor(build, value, place):
    for which in range(8):
        grads = mixed_list(build.device)
        grads[which][(place,) * grads[which].dim()] = value
        assert unscale(grads, 0.5) == 1


@pytest.mark.usefixtures("either_way")
def test_a_tensor_that_is_listed_twice_is_unscaled_twice():
    grad = torch.ones(1 << 18)
    unscale([grad, grad], 0.5)
    assert grad.unique().tolist() == [0.25]


def test_tests_before_multiplying_and_never_clears(build):
    grad = torch.tensor([60000.0], device=build.device).half()
    assert unscale([grad], 2.0) == 0
    assert grad.item() == torch.inf
    assert unscale([torch.ones(1, device=build.device)], 2.0, found=1.0) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(build, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=build.device).view(dtype)
    for factor in (1.5, 0.3, 2.0**-9):  # ties, inexact products, and subnormals
        grad = values.clone()
        unscale([grad], factor)
        torch.testing.assert_close(grad, (values.float() * factor).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("scale", "tracker", "found", "expected"),
    [
        (8.0, 0, 0.0, (8.0, 1)),
        (8.0, 2, 0.0, (16.0, 0)),
        (8.0, 3, 0.0, (8.0, 4)),
        (8.0, 2, 2.0, (4.0, 0)),
        (2.0**127, 2, 0.0, (2.0**127, 0)),
        (2.0**-149, 0, 1.0, (0.0, 0)),
    ],
)
def test_update_scale(build, scale, tracker, found, expected):
    with torch.device(build.device):
        scale, tracker, found = torch.tensor(scale), torch.tensor(tracker, dtype=torch.int32), torch.tensor(found)
    assert ops.update_scale_(scale, tracker, found, 2, 0.5, 3) is scale
    assert (scale.item(), tracker.item()) == expected


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (torch.ones(1).expand(3), "single memory location"),
        (torch.ones(2).cfloat(), "complex64"),
        (torch.ones(2).long(), "int64"),
        (torch.ones(2).to_sparse(), "not a strided tensor"),
    ],
)
def test_a_bad_gradient_is_refused_before_any_is_changed(bad, message):
    good = torch.ones(2)
    with pytest.raises(RuntimeError, match=message):
        unscale([good, bad], 0.5)
    assert good.tolist() == [1, 1]


def alike():
    return [torch.ones(3, 1, 4), torch.empty(0, 2), torch.ones(9)[2:7], torch.ones(()), torch.empty(0)]


@pytest.mark.skipif(not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="needs DLPack's C exchange API")
def test_the_quick_table_is_the_slow_one_and_takes_only_lists_that_need_no_other_check():
    grads = alike()
    assert torch.equal(tabulated_if_alike(grads), tabulated(grads))
    others = (torch.ones(2).half(), torch.ones(2, 3).t(), torch.ones(2, device="meta"), torch.ones(2).to_sparse())
    for other in (*others, grads[0]):
        assert tabulated_if_alike([*grads, other]) is None


def test_a_list_of_one_dtype_is_unscaled_and_its_change_is_counted(build):
    grads = [grad.to(build.device) for grad in alike()]
    product = torch.ones(5, device=build.device, requires_grad=True) * grads[2]
    assert unscale(grads, 0.5) == 0
    assert torch.cat([grad.flatten() for grad in grads]).tolist() == [0.5] * 18
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
