import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from types import SimpleNamespace

import pytest

from gradlint.errors import InputError
from gradlint.report import store


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_newest_runs_are_kept(report, result):
    for seed in range(store.KEEP_RUNS + 3):
        store.save(report(result(seed=seed)))
    assert [store.load(path).results[0].seed for path in store.saved()] == list(range(store.KEEP_RUNS + 2, 2, -1))


def test_size_is_bounded_but_the_latest_run_always_stays(mixed, monkeypatch):
    monkeypatch.setattr(store, "KEEP_BYTES", 10)
    store.save(mixed)
    latest = store.save(mixed)
    assert store.saved() == [latest]


def test_what_a_killed_save_left_is_cleared_but_not_a_save_under_way(mixed):
    store.save(mixed)
    abandoned, under_way = store.FOLDER / ".a.partial", store.FOLDER / ".b.partial"
    abandoned.touch()
    under_way.touch()
    os.utime(abandoned, (0, 0))
    store.save(mixed)
    assert list(store.FOLDER.glob("*.partial")) == [under_way]


def test_saves_at_the_same_time_are_all_whole(report, result):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(store.save, [report(result(seed=seed)) for seed in range(16)]))
    assert sorted(store.load(path).results[0].seed for path in store.saved()) == list(range(16))


def test_saves_within_one_tick_of_the_clock_keep_their_order(report, result, monkeypatch):
    monkeypatch.setattr(store, "datetime", SimpleNamespace(now=lambda zone: datetime(2027, 1, 1)))
    for seed in range(3):
        store.save(report(result(seed=seed)))
    assert [store.load(path).results[0].seed for path in store.saved()] == [2, 1, 0]


def test_the_folder_ignores_itself(mixed):
    subprocess.run(["git", "init", "-q"], check=True)
    store.save(mixed)
    assert subprocess.check_output(["git", "status", "--porcelain"]) == b""


@pytest.mark.parametrize("figure", ["1e999", '"NaN"', '"-inf"'])
def test_a_figure_that_is_not_finite_is_refused(figure):
    tensor = {"name": "input", "ratio": 1, "error": 12345, "excess": 1}
    result = {"id": "x", "probe": "x", "dtype": "float32", "status": "fail", "gradients": [tensor]}
    text = json.dumps({"schema_version": 1, "environment": {"torch": "2", "device": "cpu"}, "results": [result]})
    assert store.parse(text.encode(), "edited.json").findings
    with pytest.raises(InputError, match=r"edited\.json: .* not finite"):
        store.parse(text.replace("12345", figure).encode(), "edited.json")
