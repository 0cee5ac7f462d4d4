"""What holds for every probe of the catalogue."""

import platform
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.utils.checkpoint

from gradlint.errors import InputError
from gradlint.probes import Input, Workload, kinks, layer_norm
from gradlint.probes.catalogue import PROBES
from gradlint.probes.resampling import between_pixels
from gradlint.scan.cases import configured, make_case
from gradlint.scan.run_case import examine
from tests.oracle.planting import spoiled

pytestmark = pytest.mark.usefixtures("one_thread")
CPU = torch.device("cpu")
FOUNDING = {"roi_align", "embedding", "embedding_bag", "sync_batch_norm", "layer_norm", "grad_scaler"}
BY_NAME = {probe.name: probe for probe in PROBES}
CATALOGUE = [p for p in PROBES if p.name not in FOUNDING and configured(p, {}).ranks == 1]
# docs/stock-findings.md confirms that some released torch gives these a finding at their default params.
LOSSY_IN_FLOAT16 = {"grid_sample"}
overweight = spoiled(lambda gradient: gradient * 1.05)
# Adds its gradient to a buffer that it never cleared.
unwritten = spoiled(lambda gradient: torch.empty_like(gradient).add_(gradient), in_float64=False)
every_probe = pytest.mark.parametrize("probe", CATALOGUE, ids=lambda probe: probe.name)


def with_fault(workload, name):
    """The fault is in float64 too, so a probe with no reference of its own must find it by differences."""

    def faulty(**arguments):
        if workload.differentiated:
            return workload.fn(**arguments | {name: overweight(arguments[name])})
        results = workload.fn(**arguments)
        return results | {name: results[name] * 1.05}

    return replace(workload, fn=faulty)


def examined(instance, seed=0):
    result = examine(make_case(instance, seed=seed), CPU)
    if result.status == "skip" and ("torchvision" in result.message or "this torch has no" in result.message):
        pytest.skip(result.message)
    return result


@every_probe
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_sound_form_passes_and_a_planted_fault_in_any_gradient_fails(probe, dtype, monkeypatch):
    instance = configured(probe, {"dtype": dtype})
    workload, sound = instance.workload(), examined(instance)
    lacks_kernel = sound.status == "skip" and not sound.gradients
    if dtype != "float32" and (lacks_kernel or probe.name in LOSSY_IN_FLOAT16):
        pytest.skip(f"torch itself is not sound in {dtype} here: {sound.message}")
    assert sound.status == "pass", sound.message
    assert sound.gradients
    # A new seed each time, so that no reference is shared with the last workload.
    for seed, compared in enumerate(sound.gradients, 1):
        monkeypatch.setattr(probe, "workload", lambda self, name=compared.name: with_fault(workload, name))
        result = examined(instance, seed)
        assert result.status == "fail", compared.name
        assert [found.name for found in result.gradients if found.status == "fail"] == [compared.name]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc" or platform.machine() != "x86_64", reason="needs glibc's malloc")
def test_a_read_of_memory_that_was_never_written_fails_alike_on_every_run(monkeypatch):
    probe = BY_NAME["softmax"]
    instance = configured(probe, {"rows": 200, "columns": 300})
    workload = instance.workload()
    faulty = replace(workload, fn=lambda input, **options: workload.fn(unwritten(input), **options))
    monkeypatch.setattr(probe, "workload", lambda self: faulty)
    for seed in range(100, 103):
        result = examined(instance, seed)
        assert (result.status, result.cause, result.gradients[0].nan) == ("fail", "garbage values", 60_000)


@every_probe
def test_every_variant_runs_and_is_judged(probe):
    for variant in probe.variants:
        target = "math" if "math" in probe.targets else probe.targets[0]
        result = examined(configured(probe, {**variant, "target": target}))
        assert result.status not in ("error", "skip"), (result.id, result.message)


@every_probe
def test_the_least_size_of_each_dimension_is_refused_or_runs(probe):
    for name in probe.size_names():
        least = next(rule.ge for rule in probe.model_fields[name].metadata if hasattr(rule, "ge"))
        try:
            instance = configured(probe, {name: least})
        except InputError:
            continue
        result = examined(instance)
        assert result.status != "error", (result.id, result.message)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("conv2d", {"kernel_size": 11}, "leave no output"),
        ("max_pool", {"padding": 2}, "half the kernel"),
        ("adaptive_max_pool", {"width": 4097}, "equal values"),
        ("interpolate", {"scale": 1.5, "width": 4097}, "exact coordinates"),
        ("interpolate", {"align_corners": True}, "linear and bicubic"),
        ("pad", {"width": 2}, "too small"),
        ("instance_norm", {"height": 1, "width": 2}, "at least 4"),
        ("scatter_reduce", {"short_index": True}, "shorter than src"),
        ("sgd", {"nesterov": True, "momentum": 0}, "needs momentum"),
        ("roi_pool", {"output_size": 7}, "powers of 2"),
    ],
)
def test_settings_that_cannot_be_judged_are_refused(name, settings, cause):
    with pytest.raises(InputError, match=cause):
        configured(BY_NAME[name], settings)


@pytest.mark.parametrize("target", ["efficient", "cudnn"])
def test_an_attention_backend_that_the_device_lacks_is_a_skip(target):
    result = examined(configured(BY_NAME["attention"], {"target": target}))
    assert (result.status, result.message) == ("skip", f"there is no {target} attention on cpu")


def test_a_formula_gets_the_tf32_allowance_of_the_op_that_it_stands_for(monkeypatch):
    def shortened(input, weight):
        # As many bits as TF32.
        return torch.conv1d(*(t + (t.detach().half().float() - t.detach()) for t in (input, weight)))

    def formula(input, weight):
        return torch.einsum("nclk,ock->nol", input.unfold(2, 3, 1), weight)

    workload = Workload(shortened, {"input": Input((2, 8, 40)), "weight": Input((4, 8, 3))}, reference=formula)
    instance = configured(BY_NAME["conv1d"], {})
    monkeypatch.setattr(type(instance), "workload", lambda self: workload)
    assert examined(instance, 200).is_finding
    monkeypatch.setattr("gradlint.device.arithmetic.tf32_enabled", lambda device, kind: kind == "conv")
    assert examined(instance, 201).status == "pass"


def test_a_control_that_cannot_run_is_named_and_the_verdict_stands(monkeypatch):
    def refuses(input, **arguments):
        if input.dtype != torch.float64:
            raise RuntimeError("no kernel image")
        return layer_norm.formula(input, **arguments)

    monkeypatch.setattr(layer_norm, "fixed", refuses)
    result = examined(configured(layer_norm.LayerNorm, {}), 202)
    assert (result.status, result.control) == ("pass", "skip") and "no kernel image" in result.note


def test_checkpointing_that_forgets_the_random_state_fails(monkeypatch):
    real = torch.utils.checkpoint.checkpoint
    monkeypatch.setattr(torch.utils.checkpoint, "checkpoint", lambda *a, **k: real(*a, **k, preserve_rng_state=False))
    for target in BY_NAME["checkpoint"].targets:
        result = examined(configured(BY_NAME["checkpoint"], {"target": target}), seed=11)
        assert result.status == "fail"
        assert [output.status for output in result.outputs] == ["pass"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_no_window_of_a_pooling_input_holds_a_tie(dtype, dims):
    period = kinks.PERIODS[dims]
    values = kinks.distinct((1, 1, *(period + 5,) * dims), torch.Generator().manual_seed(0), period).to(dtype)
    window = values[(0, 0, *(slice(3, 3 + period),) * dims)]
    assert window.float().unique().numel() == period**dims


@pytest.mark.parametrize("span", [1, 7, 128, 129, 4096, 4097])
def test_grid_points_stay_between_pixels_in_every_dtype(span):
    grid = between_pixels((500, 1), torch.Generator().manual_seed(0), (span,))
    assert torch.equal(grid.bfloat16().double(), grid)
    assert torch.equal(grid.half().double(), grid)
    twice = (grid + 1) * span
    assert (twice - twice.round()).abs().min() >= 0.1


def test_declaring_the_whole_catalogue_does_not_import_torch():
    script = (
        "import sys; from gradlint.scan.plan import plan; from gradlint.probes.catalogue import PROBES\n"
        "assert all(plan(probe, {}) for probe in PROBES) and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
