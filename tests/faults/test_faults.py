import subprocess
import sys

import pytest
import torch

from gradlint import faults
from gradlint.errors import InputError
from gradlint.probes.registry import installed
from gradlint.scan.cases import configured, make_case
from gradlint.scan.run_case import examine


def examined(name, fault, seed=0, **settings):
    case = make_case(configured(installed().find(name), settings), seed=seed, fault=fault)
    # A simulated fault works on the whole batch, so it needs no other rank.
    return examine(case.model_copy(update={"ranks": 1}), torch.device("cpu"))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fault", faults.FAULTS, ids=lambda fault: fault.name)
def test_each_fault_fails_with_its_cause_where_the_correct_kernel_passes(fault, seed):
    faulty, correct = (examined(fault.probe, name, seed, **fault.trigger) for name in (fault.name, "none"))
    assert (faulty.status, faulty.cause, correct.status) == ("fail", fault.cause, "pass")


@pytest.mark.parametrize(
    ("name", "fault", "settings"),
    [
        ("roi_align", "over-accumulation", {"rois": 2}),
        ("embedding", "half-partial-sums", {"indices": 3080, "tokens": "hot", "gradient": "cancelling"}),
        ("embedding", "half-partial-sums", {"dtype": "float16", "padding": True, "scale_grad_by_freq": True}),
        ("sync_batch_norm", "mean-of-means", {"batches": "4+4"}),
        ("layer_norm", "half-statistics", {"dtype": "float16", "rows": 127, "mean": 300.0}),
        ("grad_scaler", "misread-inv-scale", {"target": "unscale"}),
        ("grad_scaler", "ignored-found-inf", {"target": "foreach"}),
    ],
)
def test_a_fault_is_harmless_where_the_real_one_was(name, fault, settings):
    assert examined(name, fault, **settings).status == "pass"


def test_over_accumulation_is_about_a_hundredfold_at_512_rois_and_absent_at_2():
    # 512·4·49 outputs make 196 groups, so an output is visited (196 + 1) / 2 times on average.
    assert examined("roi_align", "over-accumulation").gradients[0].ratio == pytest.approx(98.5, rel=0.02)
    assert examined("roi_align", "over-accumulation", rois=2).gradients[0].ratio == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(("index", "wrong"), [(2, "input"), (3, "weight")])
def test_a_fault_spoils_only_the_gradient_that_the_real_one_did(index, wrong):
    fault = faults.FAULTS[index]
    result = examined(fault.probe, fault.name, **fault.trigger)
    assert [tensor.name for tensor in (*result.gradients, *result.outputs) if tensor.status != "pass"] == [wrong]


def test_names_are_forgiving_and_a_wrong_one_gets_the_nearest():
    assert faults.find("roi_align", "Over_Accumulation").name == "over-accumulation"
    with pytest.raises(InputError, match="did you mean 'over-accumulation'"):
        faults.find("roi_align", "overaccumulate")
    with pytest.raises(InputError, match="softmax has no simulated fault"):
        faults.find("softmax", "none")


def test_neither_faults_nor_actions_import_torch():
    modules = "gradlint.faults, gradlint.scan.findings, gradlint.repro.confirm"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)
