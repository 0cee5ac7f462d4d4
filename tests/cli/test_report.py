"""`report` and `diff` on saved runs, and what can go wrong with the output."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gradlint.cli import main, printing
from gradlint.cli.exits import FailOn, outcome
from gradlint.report import store
from gradlint.report.display import Report
from gradlint.results import Cause, Environment, Result

COMMAND = [sys.executable, "-m", "gradlint"]


def run_with(*statuses, partial=False, message=""):
    results = [
        Result(id=f"case{n}", probe=f"probe{n}", dtype="float32", status=status, message=message)
        for n, status in enumerate(statuses)
    ]
    return Report(environment=Environment(torch="2.14.1", device="cpu"), results=results, partial=partial)


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).parents[1] / "report" / "version-1.json", "saved.json")


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (run_with("pass", "skip"), [0, 0, 0]),
        (run_with("warn"), [1, 0, 0]),
        (run_with("fail"), [1, 1, 0]),
        (run_with("error"), [1, 1, 0]),
        (run_with("skip"), [2, 2, 2]),
        (run_with(), [2, 2, 2]),
        (run_with("pass", partial=True), [130, 130, 130]),
    ],
)
def test_exit_status_at_warn_fail_and_never(report, expected):
    assert [outcome(report, level)[0] for level in (FailOn.warn, FailOn.fail, FailOn.never)] == expected


def test_the_latest_run_is_shown_and_gates_only_on_request(capsys):
    store.save(run_with("pass"))
    store.save(run_with("pass", "fail"))
    assert main(["report", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["results"]) == 2
    assert main(["report", "--fail-on", "fail"]) == 1
    assert main(["report", "--fail-on", "fail", "--select", "probe0"]) == 0


def test_with_nothing_saved_the_default_scan_runs_first(monkeypatch, capsys):
    configs = []
    monkeypatch.setattr(printing, "scan_and_save", lambda config, args: configs.append(config) or run_with("fail"))
    assert main(["report", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["results"] and "default scan" in err and configs[0].origin.endswith("default.yaml")


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.html", "<!doctype"), ("a.XML", "<?xml"), ("a.md", "## "), ("a.json", "{"), ("a.log", "Nothing new")],
)
def test_the_suffix_chooses_the_format(name, start, capsys):
    assert main(["report", "saved.json", "-o", name]) == 0
    assert Path(name).read_text(encoding="utf-8").startswith(start) and capsys.readouterr().out == ""


def test_a_format_may_be_named_by_its_suffix(capsys):
    assert main(["report", "saved.json", "--format", "XML"]) == 0
    assert capsys.readouterr().out.startswith("<?xml")


@pytest.mark.posix
def test_closed_streams_keep_the_status():
    args = ["probe", "relu", "--dtype", "fp32", "--device", "cpu"]
    assert subprocess.run(["sh", "-c", '"$@" >&- 2>&-', "sh", sys.executable, "-m", "gradlint", *args]).returncode == 0


def test_a_report_is_not_overwritten_by_its_own_rendering():
    before = Path("saved.json").read_bytes()
    assert main(["report", "saved.json", "--format", "html", "-o", "./saved.json"]) == 2
    assert Path("saved.json").read_bytes() == before


def test_diff_fails_only_on_a_regression(capsys):
    good, bad = (str(store.save(run_with(status))) for status in ("pass", "fail"))
    assert [main(["diff", *pair]) for pair in ((good, bad), (bad, good), (bad, bad))] == [1, 0, 0]
    assert "1 fixed, over 1 shared case. Exit status 0" in capsys.readouterr().out
    assert main(["report", bad, "--baseline", bad, "--fail-on", "fail"]) == 0
    assert main(["report", bad, "--baseline", good, "--fail-on", "fail", "--format", "md"]) == 1


def test_a_truncated_report_gets_status_2_from_every_command(capsys):
    Path("cut.json").write_bytes(Path("saved.json").read_bytes()[:500])
    for args in ["report", "cut.json"], ["diff", "saved.json", "cut.json"], ["scan", "--baseline", "cut.json"]:
        assert main(args) == 2
        assert "cut.json: the report is truncated" in capsys.readouterr().err


def test_a_closed_pipe_is_quiet_and_keeps_the_status():
    reader, writer = os.pipe()
    os.close(reader)
    args = [*COMMAND, "report", "saved.json", "--fail-on"]
    done = [subprocess.run([*args, level], stdout=writer, stderr=subprocess.PIPE) for level in ("never", "fail")]
    os.close(writer)
    assert [(process.returncode, process.stderr) for process in done] == [(0, b""), (1, b"")]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_to_a_full_disk_is_an_error():
    with open("/dev/full", "wb") as full:
        done = subprocess.run([*COMMAND, "report", "saved.json"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "gradlint: error: cannot write to stdout: No space left on device\n")


def test_a_terminal_that_is_not_utf8():
    store.save(run_with("fail", message="∂ is wrong"))
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert rb"\u2202 is wrong" in subprocess.check_output([*COMMAND, "report"], env=ascii_only)
    data = json.loads(subprocess.check_output([*COMMAND, "report", "--json"], env=ascii_only))
    assert data["results"][0]["message"] == "∂ is wrong"


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [(("pass", "pass"), 0), (("pass",), 0), (("pass", "skip"), 3), (("fail", "skip"), 1), (("skip", "skip"), 2)],
)
def test_a_case_that_now_skips_gives_status_3_unless_another_fails(statuses, expected):
    old, new = str(store.save(run_with("pass", "pass"))), str(store.save(run_with(*statuses)))
    assert main(["diff", old, new]) == main(["report", new, "--baseline", old, "--fail-on", "fail"]) == expected


@pytest.mark.parametrize("format", ["table", "markdown"])
def test_diff_of_reports_that_share_no_case_is_not_a_pass(format, capsys):
    assert main(["diff", "saved.json", str(store.save(run_with("pass"))), "--format", format]) == 2
    assert "no case in common" in capsys.readouterr().out


@pytest.mark.parametrize("cause", Cause)
def test_every_cause_is_explained_under_the_name_that_reports_print(cause, capsys):
    assert main(["explain", cause.value]) == main(["explain", *cause.value.upper().split()]) == 0
    assert capsys.readouterr().out.startswith(f"{cause.value}: ")


def test_a_report_with_an_unknown_cause_opens(capsys):
    Path("later.json").write_text(Path("saved.json").read_text().replace("low-precision sum", "cosmic rays"))
    assert main(["report", "later.json"]) == 0
    assert "cosmic rays" in capsys.readouterr().out
