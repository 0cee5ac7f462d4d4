"""A quick, seeded slice of benchmarks/calibration.py. It takes the tuning half, so the other stays unseen."""

import random

import pytest

from benchmarks import calibration
from benchmarks.calibration_samples import members


def test_the_two_halves_share_no_op():
    tuning, held_out = ({op.name for op in members(half).values()} for half in ("tuning", "held-out"))
    assert tuning.isdisjoint(held_out) and min(len(tuning), len(held_out)) > 150


@pytest.mark.usefixtures("one_thread")
@pytest.mark.filterwarnings("ignore")
def test_a_slice_has_no_false_alarm_and_catches_its_planted_faults():
    names = random.Random(0).sample(sorted(members("tuning")), 60)
    entries = [entry for name in names for entry in calibration.measure(name, "tuning", 3, ["check"])]
    sound = [entry for entry in entries if entry["kind"] == "sound"]
    planted = [entry for entry in entries if entry["kind"] in ("scaled", "zeroed")]
    assert len(sound) > 300 and len(planted) > 500
    assert [entry for entry in sound if entry.get("confirmed") == calibration.UNCONFIRMED] == []
    assert sum(entry["status"] == "pass" for entry in sound) >= 0.95 * len(sound)
    assert sum(entry["status"] in calibration.ALARMS for entry in planted) >= 0.98 * len(planted)
