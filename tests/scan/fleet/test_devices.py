import signal
import threading

import pytest

from gradlint.probes.registry import installed
from gradlint.scan.fleet.collective_cases import spread
from gradlint.scan.fleet.devices import side_by_side
from gradlint.scan.plan import plan
from gradlint.scan.runner import Runner


def test_cases_with_ranks_are_spread_over_the_fleet_once():
    cases = [c for name in ("layer_norm", "collective") for c in plan(installed().find(name), {"dtype": ["float32"]})]
    alone, together = spread(cases, 5)
    assert {case.probe for case in alone} == {"layer_norm"}
    assert [case.ranks for case in together] == [5] * 4


def test_a_case_too_large_for_the_whole_fleet_keeps_its_local_ranks():
    cases = plan(installed().find("ddp"), {"batch": [5, 4097], "dtype": ["float32"]})
    alone, together = spread(cases, 512)
    assert [(case.params["batch"], case.ranks) for case in (*alone, *together)] == [(4097, 2), (5, 512)]


@pytest.mark.posix
def test_devices_run_side_by_side_until_interrupted(case, misbehaving_folder, monkeypatch):
    monkeypatch.syspath_prepend(misbehaving_folder)
    with Runner("cpu", workers=1) as first:
        monkeypatch.setenv("RANK", "1")
        with Runner("cpu", workers=1) as second:
            spanning = plan(installed().find("collective"), {"world_size": [3], "dtype": ["float32"]})[0]
            report = side_by_side([first, second], [case("wrong", rank=1), spanning])
            found = [(result.rank, result.ranks, result.status) for result in report.results]
            assert (found, report.partial) == ([(0, 1, "pass"), (1, 1, "fail"), (None, 2, "pass")], False)

            def interrupt(result):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

            report = side_by_side([first, second], [case(), case("sleep")], interrupt)
            assert report.partial and report.results[0].status == "pass"
            assert not any(member.finished for member in report.fleet)
