from functools import partial

import pytest
import torch

from tests.oracle.planting import leaf, result, spoiled


def _last_zeroed(g):
    g.view(-1)[-1] = 0
    return g


@pytest.mark.parametrize("shape", [(37, 21), (777,), (3, 2, 130)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("in_float64", [True, False])
@pytest.mark.parametrize("change", [torch.clone, _last_zeroed, partial(torch.mul, other=1.05)])
def test_a_tensor_in_many_chunks_gets_the_verdict_of_the_whole(monkeypatch, change, in_float64, dtype, shape):
    def fn(x):
        return spoiled(change, in_float64=in_float64)(x).exp()

    whole = result(fn, leaf(*shape, dtype=dtype))
    monkeypatch.setattr("gradlint.oracle.chunks.CHUNK", 50)
    split = result(fn, leaf(*shape, dtype=dtype))
    assert (split.status, split.cause) == (whole.status, whole.cause)
    assert (whole.status == "pass") == (change is torch.clone)
    ours, theirs = (each.gradients[0].model_dump(include={"ratio", "error", "excess"}) for each in (split, whole))
    assert ours == pytest.approx(theirs, rel=1e-3)
