"""The default profile runs the chosen cases, and the file of their ids keeps up with the probes."""

from dataclasses import replace

import pytest

from gradlint import faults
from gradlint.probes import Input, Probe, Workload, size
from gradlint.probes.catalogue import PROBES
from gradlint.probes.registry import installed
from gradlint.scan.axes import EAGER
from gradlint.scan.cases import configured, make_case
from gradlint.scan.config.chosen import chosen_ids
from gradlint.scan.config.file import profile
from gradlint.scan.config.model import Config, ProbeSettings
from gradlint.scan.plan import plan

STALE = "run `python -m benchmarks.planted_faults choose`, as docs/benchmarks.md describes"
LINEAR = installed().find("linear")


def default_cases(name, **options):
    cases, unplanned = profile("default").narrowed([name], []).overridden(**options).planned()
    assert not unplanned
    return cases


def test_the_file_lists_exactly_the_built_in_probes():
    assert chosen_ids().keys() == {probe.name for probe in PROBES}, STALE


@pytest.mark.parametrize("probe", PROBES, ids=lambda probe: probe.name)
def test_each_chosen_case_is_still_planned_and_each_plain_variant_is_chosen(probe):
    planned, chosen = {case.id: case for case in plan(probe, {}, axes=EAGER)}, default_cases(probe.name)
    assert [planned.get(case_id) for case_id in chosen_ids()[probe.name]] == chosen, STALE
    assert {case.id for case in plan(probe, {})} <= {case.id for case in chosen}, STALE


@pytest.mark.parametrize("fault", faults.FAULTS, ids=lambda fault: fault.name)
def test_the_case_that_shows_a_simulated_fault_is_chosen(fault):
    assert make_case(configured(installed().find(fault.probe), fault.trigger)) in default_cases(fault.probe)


@pytest.mark.parametrize(
    ("name", "target", "dtype", "shape"),
    [
        ("attention", "cudnn", "float16", lambda params: params["queries"] > 128),
        ("masked_attention", "efficient", "float16", lambda params: params["keys"] % 128 == 64),
        ("copy", "to_device", "float16", lambda params: params["rows"] > 2**16),
        ("roi_align", "torchvision", "bfloat16", lambda params: params["rois"] > 4096),
        ("conv2d", "torch", "float32", lambda params: params["batch"] > 2**16),
    ],
)
def test_cases_that_matter_only_on_a_gpu_are_chosen(name, target, dtype, shape):
    assert any(shape(case.params) for case in default_cases(name, dtype=(dtype,)) if case.target == target)


def test_dtype_and_seeds_keep_to_the_chosen_cases():
    chosen = [case.id for case in default_cases("linear") if case.dtype == "float16"]
    cases = default_cases("linear", dtype=("float16",), seed=7, seeds=2)
    assert [(case.id, case.seed) for case in cases] == [(case_id, seed) for seed in (7, 8) for case_id in chosen]


def test_asking_for_axes_runs_every_case():
    every = plan(LINEAR, {}, axes=EAGER)
    assert default_cases("linear", axes=EAGER) == every and len(default_cases("linear")) < len(every)
    assert Config({"linear": ProbeSettings()}, axes=EAGER).planned()[0] == every


@pytest.mark.parametrize("settings", [ProbeSettings({"rows": [5]}), ProbeSettings(axes=("layout",))])
def test_a_probe_with_params_or_axes_of_its_own_runs_every_case(settings):
    config = replace(profile("default"), probes={"linear": settings})
    assert config.planned()[0] == plan(LINEAR, settings.sweeps, axes=settings.axes or EAGER)


def test_another_packages_probe_runs_every_case(monkeypatch):
    class Doubled(Probe):
        name = "doubled"

        rows: int = size(6, "Rows.")

        def workload(self):
            return Workload(lambda x: 2 * x, {"x": Input((self.rows, 4))})

    monkeypatch.setitem(installed().probes, "doubled", Doubled)
    assert default_cases("doubled") == plan(Doubled, {}, axes=EAGER)
