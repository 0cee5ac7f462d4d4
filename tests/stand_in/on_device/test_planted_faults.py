"""The faults that tests/probes/test_catalogue.py plants on the CPU are caught on the device too."""

from dataclasses import replace

import pytest

from gradlint.scan.cases import configured, make_case
from gradlint.scan.run_case import examine
from tests.probes.test_catalogue import BY_NAME, LOSSY_IN_FLOAT16, every_probe, unwritten, with_fault
from tests.stand_in.on_device.common import DEVICE, PROFILE


def first_that_runs(probe, dtype):
    """Returns the probe at its first target that the device does not refuse, and the result."""
    for target in probe.targets:
        instance = configured(probe, {"dtype": dtype, "target": target})
        result = examine(make_case(instance), DEVICE)
        if result.status != "skip":
            return instance, result
    pytest.skip(result.message)


@every_probe
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_sound_form_passes_and_a_planted_fault_in_any_gradient_fails(probe, dtype, monkeypatch):
    if (dtype == "float16" and probe.name in LOSSY_IN_FLOAT16) or (PROFILE, probe.name) == ("apple", "checkpoint"):
        pytest.skip("there is no sound form here")
    instance, sound = first_that_runs(probe, dtype)
    assert sound.status == "pass", sound.message
    assert sound.gradients
    workload = instance.workload()
    # A new seed each time, so that no reference is shared with the last workload.
    for seed, compared in enumerate(sound.gradients, 1):
        monkeypatch.setattr(probe, "workload", lambda self, name=compared.name: with_fault(workload, name))
        result = examine(make_case(instance, seed=seed), DEVICE)
        assert [found.name for found in result.gradients if found.status == "fail"] == [compared.name]
        assert result.status == "fail"


def test_a_read_of_device_memory_that_was_never_written_fails_on_every_run(monkeypatch):
    probe = BY_NAME["softmax"]
    instance = configured(probe, {"rows": 200, "columns": 300})
    workload = instance.workload()
    faulty = replace(workload, fn=lambda input, **options: workload.fn(unwritten(input), **options))
    monkeypatch.setattr(probe, "workload", lambda self: faulty)
    for seed in range(100, 103):
        result = examine(make_case(instance, seed=seed), DEVICE)
        assert (result.status, result.cause) == ("fail", "garbage values")
