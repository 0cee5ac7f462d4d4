import math

import pytest
import torch

from gradlint.audit.trace import sketches
from gradlint.report.parting import gaps
from gradlint.report.trace.merge import added


def sketch(tensor, how=sketches.of_batch, **options):
    pending = how(tensor, **options)
    sketches.read([pending])
    return pending.sketch()


def test_sketches_estimate_the_distance_of_their_tensors_whatever_the_errors_form():
    ratios = []
    for trial in range(120):
        tensor = torch.randn(37 + trial, 1024)
        error = torch.zeros_like(tensor)
        part = [error, error[:, trial], error[trial // 4], error[:32, 64:96], error[5, 7]][trial % 5]
        part.copy_(0.1 if trial % 2 else torch.randn_like(part) / 10)
        truth = (error.norm() / max(tensor.norm(), (tensor + error).norm())).item()
        ratios.append(gaps.in_order(sketch(tensor), sketch(tensor + error)).distance / truth)
    assert min(ratios) > 0.25 and max(ratios) < 1.7
    assert sum(0.7 < ratio < 1.3 for ratio in ratios) > 0.8 * len(ratios)


def test_a_sketch_goes_by_logical_position():
    images = torch.randn(6, 5, 40, 301)
    found = sketch(images)
    assert sketch(images.contiguous(memory_format=torch.channels_last)) == found
    assert found.norm == pytest.approx(images.double().norm().item(), rel=1e-6)
    flipped = sketch(images.flip(0))
    assert gaps.in_order(found, flipped).distance > 0.5 and gaps.pooled(found, flipped, None).distance < 1e-5


def test_the_signs_are_those_of_saved_reports():
    """Reports from other machines and releases can be compared only while these stay the same."""
    assert sketch(torch.arange(5000.0), sketches.of_weight).sums[:3] == (68402.0, 412298.0, 191726.0)


def test_the_halves_of_a_batch_pool_to_the_whole():
    batch = torch.randn(8, 3000)
    assert gaps.pooled(sketch(batch), added(sketch(batch[::2]), sketch(batch[1::2])), None).distance < 1e-5


@pytest.mark.parametrize("elements", [8, 16, 31, 64, 200])
def test_a_tensor_has_far_more_elements_than_its_sketch_has_figures(elements):
    found = sketch(torch.randn(1, elements))
    assert len({*found.sums, *found.pooled}) <= elements // 8
    found = sketch(torch.randn(elements, 2))
    assert len(found.sums) + len(found.pooled) <= 2 * elements // 8


def test_masks_of_any_dtype_are_alike():
    hidden = torch.rand(4, 64) < 0.5
    lowest = [(torch.float16, -65504), (torch.float32, -math.inf), (torch.bfloat16, torch.finfo(torch.bfloat16).min)]
    masks = [torch.zeros(4, 64, dtype=dtype).masked_fill(hidden, value) for dtype, value in lowest]
    assert len({sketch(mask, may_be_mask=True).sums for mask in masks}) == 1
    assert sketch(masks[1]).norm is None
