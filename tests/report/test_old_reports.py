"""Every command reads the reports in saved-by-0.1.0/, which that release wrote. They must never be regenerated.

Each report holds its own command. That of fleet.json ran on two ranks, and check.json is from `gradlint.check`.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import torch
import torch.nn.functional as F

from gradlint.cli import main
from gradlint.report import store
from gradlint.report.json import schema

each_report = pytest.mark.parametrize("name", ["scan.json", "fleet.json", "run.json", "check.json"])


@pytest.fixture(autouse=True)
def _beside_the_reports(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("saved-by-0.1.0"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def leaves(value, path=()):
    """Returns each number, string and null of a JSON value, by its path."""
    if not isinstance(value, (dict, list)):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {where: leaf for key, item in items for where, leaf in leaves(item, (*path, key)).items()}


@each_report
def test_every_field_survives_a_load_and_a_save(name):
    old = json.loads(Path(name).read_bytes())
    jsonschema.validate(old, json.loads(schema()))
    saved_again = json.loads(store.save(store.load(Path(name))).read_bytes())
    assert leaves(old).items() <= leaves(saved_again).items()


@each_report
@pytest.mark.parametrize("format", ["table", "json", "markdown", "junit", "html"])
def test_every_format_shows_the_findings(name, format, capsys):
    assert main(["report", name, "--format", format, "--fail-on", "fail"]) == 1
    shown = " ".join(capsys.readouterr().out.split())
    causes = [result["cause"] for result in json.loads(Path(name).read_bytes())["results"] if result["cause"]]
    assert causes and all(cause in shown for cause in causes)


@each_report
def test_diff_sees_a_finding_grow(name, capsys):
    assert main(["diff", name, name]) == 0
    assert "No finding changed" in capsys.readouterr().out
    grown = json.loads(Path(name).read_bytes())
    for result in grown["results"]:
        for tensor in result["gradients"]:
            tensor["nan"] = int(tensor["status"] == "fail")
    Path("grown.json").write_text(json.dumps(grown))
    assert main(["diff", name, "grown.json"]) == 1
    assert "worse" in capsys.readouterr().out


def test_a_scan_passes_against_its_old_baselines(capfd):
    options = ["--config", "scan.yaml", "--dtype", "bf16", "--axes", "none", "--device", "cpu"]
    assert main(["scan", *options, "--baseline", "scan.json"]) == 0
    shown = capfd.readouterr().out
    assert "over 2 shared cases" in shown and "backend:" not in shown
    assert main(["report", "--baseline", "fleet.json", "--fail-on", "fail"]) == 0
    assert "over 2 shared cases" in capfd.readouterr().out


def test_an_old_baseline_of_a_run_accepts_its_findings_and_the_call_that_it_skipped():
    command = [sys.executable, "-m", "gradlint", "run", "--baseline", "run.json", "train.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = store.load(store.saved()[0])
    assert "Wrong" in [finding.op for finding in report.findings]
    assert [result.op for result in report.results if result.unjudged] == ["TakesAQueue"]

    old = json.loads(Path("run.json").read_bytes())
    old["results"] = [result for result in old["results"] if result["op"] != "TakesAQueue"]
    Path("without.json").write_text(json.dumps(old))
    assert main(["diff", "without.json", str(store.saved()[0])]) == 3


@pytest.mark.parametrize("name", ["scan.json", "run.json"])
def test_a_finding_has_a_reproducer_that_shows_it(name, capfd):
    table = torch.zeros(1, 1, dtype=torch.bfloat16, requires_grad=True)
    F.embedding(torch.zeros(4096, dtype=torch.int64), table).sum().backward()
    if table.grad.item() == 4096:
        pytest.skip("this torch sums bfloat16 embedding gradients in float32")
    (finding,) = [finding for finding in store.load(Path(name)).findings if "embedding" in finding.id]
    assert main(["repro", finding.id, "--report", name, "--no-shrink", "-o", "repro.py"]) == 0
    assert "it shows the finding" in capfd.readouterr().err
