"""The formulas against the host build. The `build` fixture also runs each kernel's own tests on them."""

import pytest
import torch

from gradlint import ops
from gradlint.native import embedding, first_use, placement, roi_align
from gradlint.native.formats import FORMATS
from gradlint.native.formulas import chunks
from gradlint.torch_private import TorchDispatchMode, op_name, tree_flatten, tree_map_only
from tests.native.kernels import KERNELS

each_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.__name__)


def both_ways(kernel, *arguments):
    """Returns what the formula and the host build return, each with its arguments as it left them."""
    outcomes = []
    for is_compiled in (False, True):
        copies = tree_map_only(torch.Tensor, torch.clone, arguments)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(placement, "is_compiled", lambda like, answer=is_compiled: answer)
            outcomes.append([leaf for leaf in tree_flatten((kernel(*copies), copies))[0] if torch.is_tensor(leaf)])
    return outcomes


class Ops(TorchDispatchMode):
    """Notes the names of the ops that run, the dtypes of their results, and the most elements in a new one."""

    def __init__(self):
        super().__init__()
        self.names, self.dtypes, self.largest = set(), set(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        self.names.add(op_name(op))
        for tensor in filter(torch.is_tensor, tree_flatten(results)[0]):
            self.dtypes.add(tensor.dtype)
            self.largest = max(self.largest, 0 if op.is_view else tensor.numel())
        return results


@each_kernel
@pytest.mark.parametrize("elements", [300, chunks.ELEMENTS])
def test_a_formula_gives_the_host_builds_values_and_strides_in_float64(kernel, elements, monkeypatch):
    monkeypatch.setattr(chunks, "ELEMENTS", elements)
    for sample in first_use.samples(kernel.__name__, torch.float64):
        formula, compiled = both_ways(kernel, *sample)
        torch.testing.assert_close(formula, compiled, rtol=1e-12, atol=1e-12)
        assert [t.is_contiguous() for t in formula] == [t.is_contiguous() for t in compiled]


@each_kernel
@pytest.mark.parametrize("dtype", list(FORMATS)[1:], ids=str)
def test_a_formula_is_within_one_rounding_of_the_host_reference(kernel, dtype, monkeypatch):
    monkeypatch.setattr(placement, "is_compiled", lambda like: like.dtype == torch.float64)
    first_use.check(kernel, dtype, torch.device("cpu"))


@each_kernel
def test_a_formula_takes_no_float64_no_matrix_product_and_no_op_that_it_replaces(kernel, by_formula):
    samples = first_use.samples(kernel.__name__, torch.float16)
    with Ops() as seen:
        for sample in samples:
            kernel(*sample)
    assert seen.names and torch.float64 not in seen.dtypes
    assert not [name for name in seen.names for word in ("mm", "embedding", "_norm", "_amp_", "roi") if word in name]


@pytest.mark.parametrize("sampling_ratio", [0, 2, 40])
def test_no_temporary_of_roi_align_grows_with_the_rois(sampling_ratio, by_formula, monkeypatch):
    monkeypatch.setattr(chunks, "ELEMENTS", 20_000)
    maps, boxes = torch.ones(1, 8, 30, 30, requires_grad=True), torch.tensor([[0.0, 0, 0, 29, 29]]).repeat(200, 1)
    with Ops() as seen:
        pooled = roi_align.roi_align(maps, boxes, 1.0, 3, 3, sampling_ratio, False)
        roi_align.roi_align_backward(pooled, boxes, 1.0, 3, 3, *maps.shape, sampling_ratio, False)
    assert pooled.numel() <= seen.largest <= 20_000


@pytest.mark.parametrize("mode", [embedding.SUM, embedding.MEAN, embedding.MAX])
def test_non_finite_rows_and_ties_reach_the_same_bags(mode):
    generator = torch.Generator().manual_seed(0)
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 1, 1, 2], dtype=torch.float64)
    table, grad = (values[torch.randint(7, (rows, 40), generator=generator)] for rows in (9, 5))
    indices, offsets = torch.randint(9, (20,), generator=generator), torch.tensor([0, 1, 1, 4, 9, 15])
    formula, compiled = both_ways(embedding.embedding_bag, table, indices, offsets, mode, None, True, 3)
    torch.testing.assert_close(formula, compiled, equal_nan=True)
    saved = embedding.embedding_bag(table, indices, offsets, mode, None, True, 3)[1:]
    backward = both_ways(embedding.embedding_bag_backward, grad, indices, *saved, 9, False, mode, None, 3)
    torch.testing.assert_close(*backward, equal_nan=True)


@pytest.mark.parametrize("sampling_ratio", [0, 1])
def test_a_pixel_of_no_weight_spreads_no_nan(sampling_ratio):
    maps, boxes = torch.ones(1, 1, 4, 4).double(), torch.tensor([[0, 0.5, 0.5, 1.5, 1.5], [0, 0, 0, 3, 3]])
    maps[..., 2, :] = torch.nan
    formula, compiled = both_ways(roi_align.roi_align, maps, boxes, 1.0, 1, 1, sampling_ratio, False)
    torch.testing.assert_close(formula, compiled, equal_nan=True)
    assert formula[0][0].item() == 1


def test_a_result_keeps_channels_last_and_may_be_changed_in_place(by_formula):
    maps = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert ops.SyncBatchNorm(3)(maps).relu_().stride() == maps.stride()
    ops.layer_norm(maps, [5]).mul_(0).sum().backward()
    assert not maps.grad.any()
