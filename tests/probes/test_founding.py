"""The probes of the five founding faults."""

import sys
from dataclasses import replace

import pytest
import torch

from gradlint.errors import InputError
from gradlint.oracle.reference.runs import reference_for
from gradlint.probes import embedding, roi_align
from gradlint.probes.registry import installed
from gradlint.scan.cases import configured, make_case
from gradlint.scan.plan import plan
from gradlint.scan.run_case import examine
from gradlint.scan.runner import Runner
from gradlint.scan.workload_call import Values

CPU = torch.device("cpu")
ONE_RANK = ["roi_align", "embedding", "embedding_bag", "layer_norm", "grad_scaler"]


def probe(name, **settings):
    return configured(installed().find(name), settings)


def examined(name, seed=0, **settings):
    return examine(make_case(probe(name, **settings), seed=seed), CPU)


@pytest.mark.parametrize("name", [*ONE_RANK, "sync_batch_norm"])
def test_the_formula_and_the_fixed_kernel_agree_on_every_variant(name):
    for variant in ({}, *installed().find(name).variants, *[{"target": "unscale"}] * (name == "grad_scaler")):
        settings = {key: value if not isinstance(value, tuple) else value[0] for key, value in variant.items()}
        instance = probe(name, **settings)
        workload, values = instance.workload(), Values(getattr(torch, instance.dtype), 0, CPU)
        run = values.call(replace(workload, fn=workload.fixed)).run()
        kernel = reference_for(values.call(workload), run).exact
        formula = reference_for(values.call(replace(workload, fixed=None)), run).exact
        torch.testing.assert_close(kernel.outputs, formula.outputs, rtol=1e-9, atol=1e-9)
        torch.testing.assert_close(kernel.gradients, formula.gradients, rtol=1e-9, atol=1e-7)


@pytest.mark.parametrize("name", ONE_RANK)
def test_float32_passes_wherever_stock_torch_is_sound(name):
    cases = plan(installed().find(name), {"dtype": ["float32"]}, seeds=range(3))
    # Two real faults, of which the first is fixed in torch 2.14.
    real = ("embedding_bag/torch/float32/indices=96,scale_grad_by_freq", "grad_scaler/fused/float32/elements=67,skip")
    results = [examine(case, CPU) for case in cases if not case.id.startswith(real)]
    judged = [result for result in results if "torchvision" not in result.message]
    assert judged
    assert [(r.id, r.status, r.control) for r in judged] == [(r.id, "pass", "pass") for r in judged]


def test_a_row_that_is_hit_4096_times_stalls_at_256_in_bfloat16():
    table = torch.zeros(1, 1, dtype=torch.bfloat16, requires_grad=True)
    torch.nn.functional.embedding(torch.zeros(4096, dtype=torch.int64), table).sum().backward()
    result = examined("embedding", dtype="bfloat16", indices=4096, tokens="hot", gradient="ones")
    assert result.gradients[0].ratio == pytest.approx(table.grad.item() / 4096)
    assert result.status == ("pass" if table.grad.item() == 4096 else "fail")
    assert (result.control, result.gradients[0].fixed_ratio) == ("pass", 1.0)


@pytest.mark.parametrize("sampling_ratio", [0, 1, 2, 3, 4])
def test_rois_are_exact_in_float16_at_the_largest_feature_map(sampling_ratio):
    rois = roi_align.boxes((400, 5), torch.Generator().manual_seed(0), (2, 1, 240, 243), 7, sampling_ratio)
    assert torch.equal(rois.half().float(), rois)
    assert rois[:, 1:].min() < 0 < rois[:, 3:].sub(rois[:, 1:3]).min()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_table_of_max_mode_has_no_ties(dtype):
    table = embedding.untied((5000, 3), torch.Generator().manual_seed(0)).to(dtype)
    assert all(column.float().unique().numel() == embedding.DISTINCT for column in table[-embedding.DISTINCT :].T)


def test_a_missing_torchvision_is_a_skip_that_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    result = examined("roi_align", rois=2)
    assert result.status == "skip"
    assert f'pip install torchvision "torch=={torch.__version__.partition("+")[0]}"' in result.message
    assert examined("roi_align", rois=2, target="composed").status == "pass"


def test_a_scaler_that_disables_itself_is_a_finding(monkeypatch):
    real = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *args: real(*args, enabled=False))
    result = examined("grad_scaler")
    assert (result.status, "disabled itself" in result.message) == ("error", True)


def test_a_scaler_that_has_no_kernel_is_a_finding_and_not_a_skip(monkeypatch):
    def missing(*args):
        raise NotImplementedError("the operator is not currently implemented for this device")

    monkeypatch.setattr(torch, "_amp_update_scale_", missing)
    assert examined("grad_scaler").status == "error"


def test_a_scaler_that_grows_to_infinity_fails(monkeypatch):
    def unguarded(scale, tracker, found_inf, growth, backoff, interval):
        tracker.copy_((tracker + 1) * (found_inf == 0))
        scale.mul_(backoff if found_inf else growth if tracker == interval else 1.0)
        tracker.remainder_(interval)

    monkeypatch.setattr(torch, "_amp_update_scale_", unguarded)
    assert examined("grad_scaler").status == "pass"
    result = examined("grad_scaler", huge_growth=True)
    assert (result.status, result.cause) == ("fail", "wrong step")


def test_an_unscale_kernel_that_skips_its_tail_fails(monkeypatch):
    from gradlint.probes import unscale

    def whole_blocks_only(gradients, found_inf, inv_scale):
        for gradient in gradients:
            blocks = gradient.flatten()[: max(gradient.numel() // 16 * 16, 1)]
            found_inf.masked_fill_(~blocks.isfinite().all(), 1)
            gradient.mul_(inv_scale)

    monkeypatch.setattr(unscale, "kernel", lambda **arguments: unscale.searched(whole_blocks_only, **arguments))
    result = examined("grad_scaler", target="unscale")
    assert [tensor.name for tensor in result.gradients if tensor.status == "fail"] == ["found_inf"]


def test_sync_batch_norm_passes_on_real_ranks_and_says_what_it_did_not_examine():
    cases = plan(installed().find("sync_batch_norm"), {})
    assert [case.dtype for case in cases if case.params["batches"] == "0+5"] == ["float32"]
    with Runner("cpu") as runner:
        results = list(runner.run(cases))
    assert {(result.status, result.ranks) for result in results} == {("pass", 2), ("pass", 3)}
    assert all("cross-rank logic" in result.note for result in results)
    assert [tensor.name for tensor in results[0].gradients] == ["input", "weight", "bias"]
    assert [tensor.name for tensor in results[0].outputs] == ["output", "running_mean", "running_var"]


def test_the_batches_repeat_over_a_larger_world():
    assert probe("sync_batch_norm").at_ranks(5).batches == "1+7+1+7+1"


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("sync_batch_norm", {"batches": "8"}, "two or more ranks"),
        ("sync_batch_norm", {"batches": "1+-1"}, "such as 1"),
        ("sync_batch_norm", {"batches": "0+0"}, "two values"),
        ("embedding_bag", {"mode": "max", "scale_grad_by_freq": True}, "needs mode"),
        ("embedding_bag", {"mode": "mean", "weighted": True}, "needs mode=sum"),
        ("grad_scaler", {"scale": 1000}, "power of two"),
        ("roi_align", {"rois": 0}, "rois"),
    ],
)
def test_settings_that_make_no_sense_are_refused(name, settings, cause):
    with pytest.raises(InputError, match=cause):
        probe(name, **settings)
