"""The machine check's summary and exit status, with steps of the test's own."""

import gzip
import json
import shlex
import sys

import pytest

from scripts import check_machine
from scripts.check_machine import Step

SAVE = "import os; os.mkdir('.gradlint'); open('.gradlint/run-1.json', 'w').write({!r}); "


def step(name, code, statuses=(), **options):
    report = json.dumps({"results": [{"status": status} for status in statuses]})
    source = (SAVE.format(report) if statuses else "") + code
    return Step(name, 1, shlex.join(["-c", source]).replace("{", "{{").replace("}", "}}"), **options)


SLEEP = "import time; time.sleep(600)"
GOOD = step("good", "print('fine')")
CASES = {
    "passed": (step("first", "", ["pass", "warn"]), 0, "1 warn, 1 pass"),
    "failed": (step("first", "raise SystemExit('it broke')"), 1, "it broke"),
    "partial": (step("first", "raise SystemExit(3)", ["pass", "skip"]), 3, "1 skip, 1 pass"),
    "stopped": (step("first", SLEEP, ["pass"]), 3, "with 1 pass"),
    "failed before its limit": (step("first", SLEEP, ["fail"]), 1, "with 1 fail"),
    "not run": (step("first", "", package="pytest"), 3, "pytest is not installed"),
    "not run on a CPU": (step("first", "", needs_cuda=True), 3, "needs a CUDA device"),
}


@pytest.fixture
def main(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["check_machine.py", str(tmp_path / "out"), "--seconds", "4"])
    monkeypatch.setattr(check_machine, "GRACE_SECONDS", 1)
    return check_machine.main


@pytest.mark.parametrize("name", CASES)
def test_each_ending_is_reported_and_the_next_step_still_runs(name, main, tmp_path, monkeypatch):
    first, status, said = CASES[name]
    monkeypatch.setattr(check_machine, "STEPS", (first, GOOD))
    monkeypatch.setattr(check_machine.Machine, "set_up", lambda *_: ("cpu", ["torch on cpu"], ["pytest"]))
    assert main() == status
    _, _, own, after, *_ = (tmp_path / "out/summary.txt").read_text().splitlines()
    assert name.startswith(own[9:17].strip()) and said in own
    assert after.split()[:2] == ["good", "passed"] and "fine" in (tmp_path / "out/log.txt").read_text()
    if name == "passed":
        assert len(json.loads(gzip.decompress((tmp_path / "out/first.json.gz").read_bytes()))["results"]) == 2


def test_a_missing_dependency_is_one_line_and_an_earlier_summary_is_kept(main, tmp_path, monkeypatch):
    (tmp_path / "pydantic.py").write_text("raise ModuleNotFoundError(\"No module named 'pydantic'\")")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert main() == 2
    with pytest.raises(SystemExit):
        main()
    line = (tmp_path / "out/summary.txt").read_text().splitlines()[0]
    assert "Nothing was run" in line and "pydantic" in line and "--wheels" in line
