"""Runs pytest on a user's suite, in a process of its own. The plugin need not be installed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from gradlint.cli import main
from gradlint.report import store

SUITE = Path(__file__).with_name("suite.py")
ROOT = Path(__file__).parents[2]
NAMES = re.findall(r"def (test_\w+)", SUITE.read_text())
# It saves how each test ended, and what the plugin made of it.
CONFTEST = """
import json, pytest

tests = {}

@pytest.hookimpl(wrapper=True)
def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        ended = ("x" if hasattr(report, "wasxfail") else "") + report.outcome
        audit = json.loads(getattr(report, "gradlint_outcome", "{}"))
        tests[report.nodeid.rpartition("::")[2]] = {"ended": ended, "text": report.longreprtext, "audit": audit}
    return (yield)

def pytest_unconfigure(config):
    if not hasattr(config, "workerinput"):
        (config.rootpath / "tests.json").write_text(json.dumps(tests))
"""


def run_pytest(folder, *arguments, source=None, plugin=("-p", "gradlint.pytest_plugin"), **variables):
    (folder / "conftest.py").write_text(CONFTEST)
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / "test_suite.py").write_text(source or SUITE.read_text())
    command = [sys.executable, "-m", "pytest", *plugin, "--strict-markers", "-W", "error", *arguments]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"} | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert (folder / "tests.json").exists(), done.stdout + done.stderr
    tests = json.loads((folder / "tests.json").read_text())
    summary = " ".join(done.stdout.partition("= gradlint =")[2].split())
    return SimpleNamespace(status=done.returncode, tests=tests, summary=summary, folder=folder)


def named(*kinds):
    return [name for name in NAMES if name.split("_")[1] in kinds]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return run_pytest(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    return run_pytest(tmp_path_factory.mktemp("audited"), "--gradlint")


def test_only_a_wrong_gradient_changes_an_outcome(plain, audited):
    before = {name: test["ended"] for name, test in plain.tests.items()}
    assert {before[name] for name in named("wrong", "sound", "tolerated", "unjudged", "quiet")} == {"passed"}
    assert {"xskipped", "xpassed", "skipped", "failed"} < set(before.values())
    after = {name: test["ended"] for name, test in audited.tests.items()}
    assert after == before | dict.fromkeys(named("wrong"), "failed")
    assert not (plain.summary or (plain.folder / ".gradlint").exists())


@pytest.mark.parametrize("name", named("wrong"))
def test_a_failure_gives_the_finding_its_line_and_a_command(audited, name):
    text = audited.tests[name]["text"]
    assert re.match(r"gradlint: .+, at test_suite.py:\d+\n", text)
    assert re.search(r"^ +gradlint (explain|repro) ", text, re.MULTILINE)


def test_the_line_is_that_of_the_call(audited):
    line = next(n for n, text in enumerate(SUITE.read_text().splitlines(), 1) if "the line of the finding" in text)
    first = audited.tests["test_wrong_backward"]["text"].splitlines()[0]
    assert first == f"gradlint: Cube in float32: disagrees with its forward, at test_suite.py:{line}"


@pytest.mark.parametrize("name", named("fails"))
def test_a_test_that_fails_anyway_keeps_its_failure_and_gains_the_finding(plain, audited, name):
    def errors(run):
        return [line for line in run.tests[name]["text"].splitlines() if line.startswith("E ")]

    assert errors(audited) == errors(plain) != []
    assert "gradlint: Cube" in audited.tests[name]["text"]


@pytest.mark.parametrize("name", named("sound"))
def test_a_sound_test_has_every_distinct_call_judged(audited, name):
    audit = audited.tests[name]["audit"]
    assert audit["coverage"]["backward_checked"] and not audit["coverage"].get("unjudged")
    assert {result["status"] for result in audit["results"]} <= {"pass", "skip"}


@pytest.mark.parametrize("name", named("unjudged"))
def test_a_gap_is_listed(audited, name):
    audit = audited.tests[name]["audit"]
    assert audit["coverage"]["unjudged"] and any(result.get("unjudged") for result in audit["results"])


def test_the_summary_counts_what_was_judged_and_what_was_not(audited):
    assert [name for name in named("quiet") if "coverage" in audited.tests[name]["audit"]] == []
    judged = len(named("wrong", "sound", "tolerated", "fails", "xfail", "xpass", "skips")) + 1
    for phrase in (
        f"Judged the backward passes of {judged} of {len(NAMES) - 1} tests",
        "3 tests judged in part",
        "4 tests made a backward pass of which nothing was judged",
        "1 test left out by a marker",
        "4 tests only called gradlint's check or watch",
        "3 tests made no backward pass",
        "came after a test's limit",
        "repeats of those calls",
        "These findings did not fail their tests: fail Cube",
        "warn Round in float32: straight-through",
    ):
        assert phrase in audited.summary


def test_the_session_has_one_report_with_a_reproducer(audited, monkeypatch, capsys):
    monkeypatch.chdir(audited.folder)
    (path,) = store.saved()
    (finding,) = [result for result in store.load(path).findings if result.op == "getitem"]
    assert finding.params["test"] == "test_suite.py::test_wrong_op_of_torch"
    assert f"gradlint repro {finding.id}" in audited.tests["test_wrong_op_of_torch"]["text"]
    main(["report"])
    assert "Cube in float32" in capsys.readouterr().out
    assert main(["repro", finding.id, "-o", "repro.py"]) == 0


def test_the_options_choose_what_fails(tmp_path):
    chosen = "wrong_backward or straight_through or torch_func or quiet_forward"
    run = run_pytest(tmp_path, "--gradlint", "--gradlint-fail-on=unjudged", "--gradlint-ignore=a,Cube", "-k", chosen)
    failed = {name for name, test in run.tests.items() if test["ended"] == "failed"}
    assert (len(run.tests), failed) == (4, {"test_tolerated_straight_through", "test_unjudged_torch_func"})


def test_a_session_that_judged_nothing_does_not_succeed(tmp_path):
    source = "import pytest\n@pytest.mark.gradlint(skip=True)\ndef test_left_out(): pass"
    run = run_pytest(tmp_path, "--gradlint", source=source)
    assert (run.status, run.tests["test_left_out"]["ended"]) == (5, "passed") and "Nothing was judged" in run.summary
    for option in ("--gradlint-fail-on=never", "--collect-only"):
        assert run_pytest(tmp_path, "--gradlint", option, source=source).status == 0


def test_a_bad_marker_is_an_error_of_its_test(tmp_path):
    causes = {"ignor='a'": "not 'ignor'", "'a'": "not 'a'", "ignore=[int]": "takes names", "memory=0": "more than 0"}
    tests = [f"@pytest.mark.gradlint({given})\ndef test_{n}(): pass" for n, given in enumerate(causes)]
    run = run_pytest(tmp_path, "--gradlint", source="\n".join(["import pytest", *tests]))
    for number, cause in enumerate(causes.values()):
        assert cause in run.tests[f"test_{number}"]["text"]


def test_the_examples_in_the_manual_pass(tmp_path):
    examples = re.findall("```python\n(.*?)```", (ROOT / "docs/ci.md").read_text(encoding="utf-8"), re.DOTALL)
    run = run_pytest(tmp_path, "--gradlint", source="\n".join(examples))
    assert (run.status, len(run.tests)) == (0, 3), run.tests


def test_xdist_workers_share_one_report(tmp_path):
    pytest.importorskip("xdist")
    run = run_pytest(tmp_path, "--gradlint", "-p", "xdist.plugin", "-n2", "-k", "wrong_backward or sound_jacobian")
    assert run.status == 1 and "Judged the backward passes of 2 of 2 tests" in run.summary
    (path,) = tmp_path.glob(".gradlint/run-*.json")
    assert {"Cube", "tanh"} < {result.op for result in store.load(path).results}


def test_the_entry_point_loads_nothing_else_without_the_flag(tmp_path):
    """The metadata of an installed package is written here, with the entry point that pyproject.toml declares."""
    declared = re.search(r'entry-points.pytest11]\n(\w+) = "(.+)"', (ROOT / "pyproject.toml").read_text())
    info = tmp_path / "site" / "torch_gradlint-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: torch-gradlint\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[pytest11]\n{declared[1]} = {declared[2]}\n")
    source = """
import sys, pytest

@pytest.mark.gradlint(ignore="a")
def test_modules():
    loaded = {name for name in sys.modules if name.startswith(("gradlint", "torch", "pydantic"))}
    assert loaded == {"gradlint", "gradlint.pytest_plugin"}
"""
    path = os.pathsep.join(filter(None, [str(info.parent), os.environ.get("PYTHONPATH")]))
    run = run_pytest(tmp_path, source=source, plugin=("-p", declared[1]), PYTHONPATH=path)
    assert run.status == 0, run.tests
