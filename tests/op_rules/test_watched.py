import pytest
import torch
import torch.distributed as dist

from gradlint.op_rules.watched import is_collective, is_watched

COLLECTIVES = [dist.all_reduce, torch.ops.c10d.allreduce_, torch.ops._c10d_functional.all_reduce.default]


@pytest.mark.parametrize("fn", COLLECTIVES)
def test_a_collective_is_known_and_not_watched(fn):
    assert is_collective(fn) and not is_watched(fn)


@pytest.mark.parametrize(
    "fn",
    [torch.empty_like, torch.nn.init.normal_, torch.Tensor.shape.__get__, torch.ops.profiler._record_function_exit],
)
def test_a_function_that_computes_nothing_from_values_is_not_watched(fn):
    assert not is_watched(fn)


def test_a_name_that_only_resembles_an_unwatched_one_is_watched():
    def fill_empty_rows(x):
        return x

    assert all(map(is_watched, (fill_empty_rows, torch.Tensor.T.__get__, torch.distributions.kl_divergence)))
