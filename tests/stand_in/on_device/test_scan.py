"""A seeded slice of the default scan has no error and no false alarm. whole_scan.py runs every eager case."""

import random

import torch

from gradlint.device.flags import flags_in_force
from gradlint.scan.config import file
from gradlint.scan.run_case import examine
from gradlint.scan.tf32 import with_tf32_off
from tests.stand_in.false_alarms import ERROR, FALSE_ALARM, kind_of
from tests.stand_in.on_device.common import DEVICE, PROFILE

SLICE = 800


def test_a_slice_of_the_default_scan_has_no_error_and_no_false_alarm():
    planned, _ = file.profile("default").planned()
    cases = [case for case in with_tf32_off(planned, flags_in_force(DEVICE)) if case.ranks == 1]
    results = [examine(case, DEVICE) for case in random.Random(PROFILE).sample(cases, SLICE)]
    findings = [result for result in results if result.is_finding]
    kinds = [kind_of(PROFILE, result, examine(result.case, torch.device("cpu"))) for result in findings]
    wrong = [f"{r.id}: {r.message}" for r, kind in zip(findings, kinds, strict=True) if kind in (ERROR, FALSE_ALARM)]
    assert not wrong, "\n".join(wrong)
    # A device on which everything was skipped would have neither.
    assert sum(result.status == "pass" for result in results) > 0.7 * SLICE
