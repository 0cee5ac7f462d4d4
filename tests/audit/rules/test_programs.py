"""The scripts of `benchmarks/step_programs`: each sound one is silent, and each fault is found on a marked line."""

import runpy
import subprocess
import sys

import pytest

from benchmarks.step_rules import PROGRAMS, marks, outcome
from gradlint.report import store

SCRIPTS = sorted([*PROGRAMS.glob("sound/*.py"), *PROGRAMS.glob("faulty/*.py")])
NEED_LIBRARIES = ("lightning_", "accelerate_")
ON_RANKS = [script for script in SCRIPTS if script.name.startswith("ranks_")]
ALONE = [s for s in SCRIPTS if s not in ON_RANKS and not s.name.startswith(NEED_LIBRARIES)]

RANK = """
import runpy, sys
from functools import partial
from pathlib import Path

import torch.distributed as dist

import gradlint
from gradlint.report.formats import json

rank, initialize = int(sys.argv[1]), dist.init_process_group
for script in map(Path, sys.argv[2:]):
    store = dist.FileStore(f"{script.stem}.store", 2)
    dist.init_process_group = partial(initialize, store=store, rank=rank, world_size=2)
    with gradlint.watch(save=False) as watcher:
        runpy.run_path(str(script), run_name="__main__")
    Path(f"{script.stem}.{rank}.json").write_text(json.render(watcher.report))
"""


def expected(script):
    return "found" if marks(script) else "silent"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("script", ALONE, ids=lambda script: script.stem)
def test_a_script_gets_its_verdict_and_trains_as_it_does_unwatched(audit, capsys, script):
    runpy.run_path(str(script), run_name="__main__")
    unwatched = capsys.readouterr().out
    report = audit(lambda: runpy.run_path(str(script), run_name="__main__"))
    assert (outcome(script, report), capsys.readouterr().out) == (expected(script), unwatched), report


def test_scripts_on_two_ranks_get_their_verdicts(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    ranks = [subprocess.Popen([sys.executable, "rank.py", str(rank), *map(str, ON_RANKS)]) for rank in (0, 1)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    reports = {script: store.load(tmp_path / f"{script.stem}.0.json") for script in ON_RANKS}
    assert {s.stem: outcome(s, reports[s]) for s in ON_RANKS} == {s.stem: expected(s) for s in ON_RANKS}
    assert not [r for report in reports.values() for r in report.results if "gradlint itself" in r.message]
