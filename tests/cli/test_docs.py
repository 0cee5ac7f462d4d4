"""The examples in the manual work."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from gradlint.cli import main, printing
from gradlint.report import store
from gradlint.scan.config import file

ROOT = Path(__file__).parents[2]


def examples(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_example_configs_give_cases(tmp_path):
    configs = examples("configs.md", "yaml")
    assert configs
    for text in configs:
        (tmp_path / "my.yaml").write_text(text)
        cases, unplanned = file.load(tmp_path / "my.yaml").planned()
        assert cases and not unplanned


def test_the_example_report_loads(tmp_path):
    (tmp_path / "a.json").write_text(examples("report-format.md", "json")[0])
    assert not store.load(tmp_path / "a.json").ok


def test_the_workflows_commands_pass_on_an_unchanged_scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    baseline = store.load(shutil.copy(ROOT / "tests/report/version-1.json", tmp_path / "gradlint-baseline.json"))
    monkeypatch.setattr(printing, "scan_and_save", lambda *_: store.save(baseline) and baseline)
    steps = yaml.safe_load((ROOT / "docs/gradlint.yml").read_text())["jobs"]["scan"]["steps"]
    lines = [line for step in steps for line in step.get("run", "").splitlines() if line.startswith("gradlint")]
    assert [main(shlex.split(line.partition(">>")[0])[1:]) for line in lines] == [0] * 5
    assert {path.suffix for path in tmp_path.glob(steps[-1]["with"]["path"])} == {".xml", ".html", ".json"}


def test_the_readmes_audit_is_what_its_example_gives(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    command, *shown = examples("../README.md", "console")[0].split("$ ")[-1].splitlines()
    run = subprocess.run([sys.executable, "-m", *command.split()], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 1
    finding = " ".join(line.strip() for line in shown if line != "...")
    assert "token-weights" in finding and " ".join(finding.split()) in " ".join(run.stdout.split())
