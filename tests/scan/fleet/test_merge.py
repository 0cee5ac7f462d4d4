import pytest

from gradlint.errors import InputError
from gradlint.report import store, wording
from gradlint.report.formats import json
from gradlint.results import Environment, Member, Result
from gradlint.scan.fleet.merge import Merger, encode


def result(status):
    return Result(id="op/torch/float32", probe="op", dtype="float32", status=status, message="two\nlines")


def merged(fold):
    merger = Merger(6, fold)
    for rank in (4, 2, 0, 5, 1, 3):
        environment = Environment(torch="2.13.0" if rank == 0 else "2.14.1", device=f"cuda:{rank}")
        merger.members[rank] = Member(rank=rank, host=f"node{rank // 2}", environment=environment, finished=True)
        merger.add(rank, encode(result("fail" if rank == 3 else "pass")))
    return merger.report()


def test_a_small_fleet_keeps_every_result():
    report = merged(fold=False)
    assert [(r.rank, r.host, r.peers) for r in report.results] == [(n, f"node{n // 2}", ()) for n in range(6)]
    assert (report.environment.torch, report.partial) == ("2.14.1", False)


def test_folding_keeps_one_result_for_each_outcome_and_loses_no_rank():
    report = merged(fold=True)
    assert [(r.status, r.rank, r.peers) for r in report.results] == [("pass", 0, ((1, 2), (4, 5))), ("fail", 3, ())]
    assert wording.totals(report) == wording.totals(merged(fold=False)) == "1 fail, 5 pass"
    assert store.parse(json.render(report).encode(), "report") == report


def test_a_fleet_in_which_nothing_started_is_bad_input():
    merger = Merger(2, False)
    merger.add(1, encode(result("error")))
    with pytest.raises(InputError, match="two"):
        merger.report()
