from dataclasses import replace

import pytest
import torch

from gradlint.oracle.judge import judge
from tests.oracle.planting import leaf, observed, spoiled

UNEVEN = 1 + 3 * torch.rand(40, 20, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("scaled", lambda g: g * 3),
        ("over-accumulated", lambda g: g * UNEVEN),
        ("zeroed or dropped", lambda g: g.index_fill(0, torch.tensor(3), 0)),
        ("overflow", lambda g: g.index_fill(0, torch.tensor(3), torch.inf)),
        ("NaN from finite values", lambda g: g.index_fill(0, torch.tensor(3), torch.nan)),
        ("garbage values", lambda g: UNEVEN.flip(0) ** 20),
        ("low-precision sum", lambda g: g.bfloat16().float()),
        ("disagrees with its forward", lambda g: g + g.roll(1)),
    ],
)
def test_the_pattern_of_an_error_names_its_cause(cause, change):
    call, run = observed(lambda x: spoiled(change, in_float64=False)(x), x=leaf(40, 20))
    assert judge(call, run).cause == cause


def test_a_call_that_may_not_run_again_is_not_run_again():
    def fn(x):
        dtypes.append(x.dtype)
        return spoiled(lambda g: g * 2, in_float64=False)(x).relu()

    dtypes = []
    call, run = observed(fn, x=leaf(6, 5, dtype=torch.bfloat16))
    assert judge(replace(call, may_rerun=False), run).status == "fail"
    assert set(dtypes[1:]) == {torch.float64}


def test_a_fault_that_needs_an_earlier_call_is_stale_state():
    def earlier(x):
        left_behind.append(2.0)
        return x

    left_behind = []
    stale = spoiled(lambda g: g * (left_behind.pop() if left_behind else 1.0), in_float64=False)
    call, _ = observed(lambda x: stale(x), x=leaf(30))
    call = replace(call, earlier=replace(call, fn=earlier))
    assert judge(call, call.run()).cause == "stale state"
