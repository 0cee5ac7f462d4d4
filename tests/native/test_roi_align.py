import random
from functools import partial

import pytest
import torch

from gradlint import ops
from gradlint.probes.roi_align import SPATIAL_SCALE, composed


def awkward_boxes(count, images, height, width):
    """Inside, overhanging, far outside, thinner than a pixel, empty and inverted."""
    starts = (torch.rand(count, 2) * 1.6 - 0.4) * torch.tensor([width, height])
    lengths = torch.tensor([0, 0.3, 1.7, 6.1, 40, -3.3])[torch.randint(6, (count, 2))] * (0.5 + torch.rand(count, 2))
    return torch.cat([torch.randint(images, (count, 1)), starts / SPATIAL_SCALE, (starts + lengths) / SPATIAL_SCALE], 1)


def test_matches_the_formula_on_awkward_boxes(build):
    for seed in range(16):
        pick = random.Random(seed).choice
        shape = (pick([1, 3]), pick([1, 5, 17, 131]), pick([1, 2, 9]), pick([1, 11, 70]))
        options = {
            "output_size": pick([1, 2, 9]),
            "sampling_ratio": pick([-1, 0, 1, 3]),
            "aligned": pick([True, False]),
        }
        features = torch.randn(shape).to(build.dtype(seed))
        if pick([True, False]):
            features = features.contiguous(memory_format=torch.channels_last)
        build.agree(
            partial(ops.roi_align, spatial_scale=SPATIAL_SCALE, **options),
            lambda x, rois, options=options: composed(x, rois.double(), **options),
            [features],
            awkward_boxes(pick([1, 7, 7, 35]), shape[0], *shape[2:]),
        )


@pytest.mark.parametrize(("sampling_ratio", "aligned"), [(0, False), (0, True), (2, False), (2, True)])
@pytest.mark.usefixtures("either_way")
def test_matches_torchvision_with_oblong_bins_and_samples_on_the_edges(sampling_ratio, aligned):
    torchvision = pytest.importorskip("torchvision")
    torch.manual_seed(0)
    # Whole and half pixels put samples exactly at -1 and at the map's size, which still count.
    starts = torch.randint(-8, 14, (300, 2)) / 2
    boxes = list(torch.cat([starts, starts + 2 ** torch.randint(1, 5, (300, 2))], 1).double().chunk(2))
    features = torch.randn(2, 3, 6, 7, dtype=torch.float64, requires_grad=True)
    own, stock = (
        f(features, boxes, (2, 4), 1.0, sampling_ratio, aligned) for f in (ops.roi_align, torchvision.ops.roi_align)
    )
    torch.testing.assert_close(own, stock)
    torch.testing.assert_close(*(torch.autograd.grad(output, features, stock.detach()) for output in (own, stock)))


@pytest.mark.usefixtures("either_way")
def test_first_and_second_derivatives_match_finite_differences():
    torch.manual_seed(0)
    pool = partial(ops.roi_align, boxes=awkward_boxes(6, 2, 4, 5), output_size=(2, 3), spatial_scale=SPATIAL_SCALE)
    features = torch.randn(2, 2, 4, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(pool, features)
    assert torch.autograd.gradgradcheck(pool, features)


def test_no_rois_give_a_zero_gradient(build):
    features = torch.ones(2, 3, 4, 5, device=build.device, requires_grad=True)
    pooled = ops.roi_align(features, torch.empty(0, 5, device=build.device), 2)
    pooled.sum().backward()
    assert pooled.shape == (0, 3, 2, 2)
    assert not features.grad.any()


@pytest.mark.usefixtures("either_way")
def test_a_box_far_larger_than_the_map_costs_no_more_than_the_map():
    side = 2.0**31
    pooled = ops.roi_align(torch.ones(1, 1, 4, 4).double(), torch.tensor([[0, 0, 0, side, side]]), 1)
    assert pooled.item() == 16 / side**2


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(
    ("box", "sampling_ratio", "expected"),
    [
        ([0, torch.nan, 2, 2], 2, torch.nan),
        ([-torch.inf, 0, 2, 2], 2, torch.nan),
        ([0, 0, torch.inf, 2], 2, 0),
        ([0, 0, 1e20, 2], 2, 0),
        ([0, torch.nan, 2, 2], 0, 0),
        ([0, 0, torch.inf, 2], 0, 0),
        ([-1e20, 0, 1e20, 2], 0, 0),
        ([1e20, 0, 1e20, 2], 0, 0),
    ],
)
def test_a_wild_box_gives_nan_or_zero_and_spares_the_others(build, box, sampling_ratio, expected, aligned):
    with torch.device(build.device):
        features, boxes = torch.ones(2, 1, 4, 6, requires_grad=True), torch.tensor([[0, *box], [1, 1, 1, 3, 3]])
    pooled = ops.roi_align(features, boxes.float(), 2, 1.0, sampling_ratio, aligned)
    pooled.sum().backward()
    assert pooled.flatten().tolist() == pytest.approx([expected] * 4 + [1] * 4, nan_ok=True)
    assert features.grad.sum((1, 2, 3)).tolist() == pytest.approx([expected, 4], nan_ok=True)


@pytest.mark.parametrize(
    ("box", "options", "message"),
    [
        ([2, 0, 0, 1, 1], {}, "batch indices"),
        ([-1, 0, 0, 1, 1], {}, "batch indices"),
        ([torch.nan, 0, 0, 1, 1], {}, "batch indices"),
        ([0, 0, 0, 1, 1], {"sampling_ratio": 10**9}, "sampling_ratio"),
        ([0, 0, 0, 1, 1], {"output_size": -1}, "height and width"),
    ],
)
@pytest.mark.usefixtures("either_way")
def test_bad_input_is_refused(box, options, message):
    with pytest.raises(RuntimeError, match=message):
        ops.roi_align(torch.ones(2, 1, 4, 4), torch.tensor([[1.0, 0, 0, 2, 2], box]), **{"output_size": 2, **options})
