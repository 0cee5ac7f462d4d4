"""`scan` and `probe` from end to end, with probes of another package whose verdicts hold on any torch."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PLUGIN = '''
from gradlint.probes import Input, Probe, Workload

def double(input, slope):
    return slope * input + ((2 - slope) * input).detach()

class Double(Probe):
    """Doubles its input, and is right only at slope 2."""
    name, dtypes = "double", ("float32",)
    slope: float = 2.0
    def workload(self):
        return Workload(double, {"input": Input((64,))}, {"slope": self.slope})

class Unplannable(Probe):
    name = "unplannable"
    def workload(self):
        raise KeyError("oops")
'''
ENTRY_POINTS = "[gradlint.probes]\ndouble = mine:Double\nunplannable = mine:Unplannable\nbroken = absent_module:Probe\n"


@pytest.fixture(autouse=True)
def _with_plugin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    info = tmp_path / "site" / "mine-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    (info.parent / "mine.py").write_text(PLUGIN)
    monkeypatch.setenv("PYTHONPATH", str(info.parent), prepend=os.pathsep)


def start(args):
    # These verdicts are the CPU's, and the default device is the machine's accelerator.
    device = ["--device", "cpu"] if args.startswith(("scan", "probe")) else []
    command = [sys.executable, "-m", "gradlint", *args.split(), *device]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    out, err = process.communicate(timeout=300)
    return process.returncode, out, err


def gradlint(args):
    return finish(start(args))


def statuses(out):
    return [result["status"] for result in json.loads(out)["results"]]


def test_a_scan_with_broken_probes_then_two_at_once_against_it_as_baseline():
    Path("a.yaml").write_text("probes:\n  double: {slope: [2, 2.1]}\n  broken:\n  unplannable:\n")
    status, out, _ = gradlint("scan --config a.yaml --json")
    assert (status, statuses(out)) == (1, ["pass", "fail", "error", "error"])
    assert "absent_module" in out and "oops" in out
    assert gradlint("report --json")[:2] == (0, out)
    assert "broken could not be loaded" in gradlint("list")[1]

    Path("base.json").write_text(out, encoding="utf-8")
    Path("b.yaml").write_text("probes: {double: {slope: 4}}")
    both = [start(f"scan --config {name}.yaml --seed 1 --baseline base.json") for name in "ab"]
    same, worse = map(finish, both)
    assert same[0] == 0 and same[1].endswith("Exit status 0: no new failure.\n")
    assert worse[0] == 1 and "1 worse" in worse[1] and "'broken' could not be loaded" in worse[2]
    assert len(list(Path(".gradlint").glob("run-*.json"))) == 3


def test_a_simulated_sweep_shows_each_size_and_is_not_saved():
    status, out, _ = gradlint("probe roi_align --rois 2,512 --target composed --dtype fp32 --fault over-accumulation")
    ratios = {case: float(ratio) for case, ratio in re.findall(r"^(?:pass|fail) +(rois=\d+) +input +(\S+)", out, re.M)}
    assert status == 1 and ratios["rois=2"] == 1 and 80 < ratios["rois=512"] < 120
    assert "SIMULATED" in out and not Path(".gradlint").exists()


def test_results_are_printed_where_they_cannot_be_saved():
    Path(".gradlint").touch()
    status, out, err = gradlint("probe double")
    assert status == 0 and out.endswith("1 pass. Exit status 0: no case failed.\n") and "was not saved" in err
