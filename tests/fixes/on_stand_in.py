"""These tests need a process that has the stand-in. test_without_a_build.py starts one for each profile."""

import pytest
import torch
import torch.nn.functional as F
from torch_standin.library import register
from torchvision.ops import roi_align

import gradlint
from gradlint import native, ops
from gradlint.native import first_use, host
from gradlint.scan.config.model import Config
from gradlint.scan.run_case import examine
from tests.native.kernels import KERNELS
from tests.stand_in.on_device.common import DEVICE, PROFILE, drawn, gradients, relative_error

# On a real device this op passes its tensors on to the dense backward. The stand-in would give that host aliases.
register("aten::_embedding_bag_backward", "PrivateUse1", "view")

TOKENS = torch.randint(-40, 9, (64, 64), generator=torch.Generator().manual_seed(0)).clamp(min=0)
BOXES = torch.tensor([[0, 0.5, 1, 7.25, 6], [1, -2, 0, 3, 12]]).repeat(200, 1)
ON_DEVICE = {"tokens": TOKENS.to(DEVICE), "boxes": BOXES.half().to(DEVICE)}
ON_HOST = {"tokens": TOKENS, "boxes": BOXES.double()}


def bags(mode):
    return lambda given, table: F.embedding_bag(given["tokens"], table, mode=mode, padding_idx=1)


def weighted_bags(given, table, factors):
    return F.embedding_bag(given["tokens"], table, mode="sum", per_sample_weights=factors)


def pooled(ratio):
    return lambda given, maps: roi_align(maps, given["boxes"], 3, sampling_ratio=ratio)


# Each call has the shapes of its inputs, the number of kernels that check indices, and the number that size a grid.
CALLS = {
    "embedding": (lambda given, table: F.embedding(given["tokens"], table), [(9, 40)], 1, 0),
    "bag, sum": (bags("sum"), [(9, 40)], 2, 0),
    "bag, mean": (bags("mean"), [(9, 40)], 2, 0),
    "bag, max": (bags("max"), [(9, 40)], 2, 0),
    "bag, weighted": (weighted_bags, [(9, 40), (64, 64)], 3, 0),
    "layer_norm": (lambda given, x, *affine: F.layer_norm(x, [40], *affine), [(4096, 40), (40,), (40,)], 0, 0),
    "sync_batch_norm": (None, [(64, 5, 8, 8)], 0, 0),
    "roi_align": (pooled(2), [(2, 6, 9, 11)], 2, 0),
    "roi_align, adaptive": (pooled(0), [(2, 6, 9, 11)], 2, 2),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_patched_call_is_rounded_once_and_no_tensor_is_copied_to_the_host(name, monkeypatch):
    call, shapes, checks, grids = CALLS[name]
    call = call or (lambda given, x: ops.SyncBatchNorm(5, affine=False, track_running_stats=False)(x))
    inputs = [drawn(*shape, dtype=torch.float16, seed=seed) for seed, shape in enumerate(shapes)]
    wide = [tensor.double() for tensor in inputs]
    grad_output = drawn(*call(ON_HOST, *wide).shape, dtype=torch.float16, seed=9) + 1
    exact = gradients(lambda *leaves: call(ON_HOST, *leaves), wide, grad_output.double())
    inputs, grad_output = [tensor.to(DEVICE) for tensor in inputs], grad_output.to(DEVICE)
    monkeypatch.delattr(host, "run")
    with gradlint.patch(), torch.standin.counted() as counts:
        found = gradients(lambda *leaves: call(ON_DEVICE, *leaves), inputs, grad_output)
    for own, reference in zip(found, exact, strict=True):
        assert relative_error(own, reference) <= 1.01 * relative_error(reference.half(), reference)
    # ROCm checks indices by a device-side assert. Otherwise the host reads one flag, and two numbers for a grid.
    assert counts.syncs == grids + checks * (PROFILE == "apple")
    assert counts.bytes_to_host <= 8 * counts.syncs


def test_the_scalers_ops_never_wait_and_widen_the_scale():
    with torch.device(DEVICE):
        grads = [torch.full((3, 2), 2.0**15).half().t(), torch.tensor(torch.inf)]
        found, scale, tracker = torch.zeros(1), torch.tensor(2.0**30), torch.tensor(5, dtype=torch.int32)
    with gradlint.patch("grad_scaler"), torch.standin.counted() as counts:
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found, 1 / scale)
        torch._amp_update_scale_(scale, tracker, found, 2.0, 0.5, 2000)
    assert (counts.syncs, counts.bytes_to_host) == (0, 0)
    assert grads[0].tolist() == [[2.0**-15] * 3] * 2
    assert (found.item(), scale.item(), tracker.item()) == (1, 2.0**29, 0)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.__name__)
def test_every_formula_agrees_with_the_host_reference(kernel):
    first_use.check(kernel, torch.bfloat16, DEVICE)


def test_a_bad_index_is_refused():
    with gradlint.patch("embedding_bag"), pytest.raises(RuntimeError, match="out of range"):
        F.embedding_bag(ON_DEVICE["tokens"], torch.ones(8, 2, device=DEVICE))


def test_a_scan_finds_a_cure_and_takes_a_formula_for_no_control():
    assert (native.on_device(DEVICE), native.where(DEVICE)) == (False, "torch ops")
    cases, _ = Config().narrowed(["embedding"], []).planned()
    results = (examine(case, DEVICE) for case in cases if case.dtype == "bfloat16")
    finding = next(result for result in results if result.status == "fail")
    assert finding.cure and finding.control is None
    assert finding.gradients[0].fixed_ratio == pytest.approx(1, abs=0.01)
