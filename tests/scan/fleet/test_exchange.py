import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import HashStore

from gradlint.results import Environment, Result
from gradlint.scan.fleet import World, exchange
from gradlint.scan.fleet.exchange import Abandoned, Exchange

RESULT = Result(id="op/torch/float32", probe="op", dtype="float32", status="pass")


def joined(store, rank, size):
    member = Exchange(store, World(rank, size), cases=1)
    member.announce(Environment(torch="2", device="cpu"))
    return member


def test_results_travel_as_json_as_they_complete(wait_until):
    store = HashStore()
    other = joined(store, 1, 2)
    other.publish(RESULT)

    def lines():
        keys = (f"parcel/1/{number}" for number in range(100))
        return [json.loads(line) for key in keys if store.check([key]) for line in store.get(key).splitlines()]

    wait_until(lambda: RESULT.model_dump(exclude_defaults=True) in lines())
    assert other.close(finished=True) is None
    report = joined(store, 0, 2).close(finished=True)
    assert ([result.rank for result in report.results], report.partial, lines()) == ([1], False, [])


def test_more_results_than_one_parcel_holds_all_arrive(monkeypatch):
    monkeypatch.setattr(exchange, "_PARCEL_BYTES", 300)
    store = HashStore()
    other = joined(store, 1, 2)
    for seed in range(100):
        other.publish(RESULT.model_copy(update={"seed": seed}))
    other.close(finished=True)
    assert [result.seed for result in joined(store, 0, 2).close(finished=True).results] == list(range(100))


def test_a_rank_that_falls_silent_is_named_and_not_waited_for(monkeypatch):
    monkeypatch.setattr(exchange, "SILENCE_SECONDS", 1.0)
    store = HashStore()
    store.set("parcel/1/0", "{}\n")
    first = joined(store, 0, 2)
    with pytest.raises(Abandoned):
        first.vote(False)
    report = first.close(finished=True)
    assert (report.partial, [member.finished for member in report.fleet]) == (True, [True, False])


def test_every_rank_learns_whether_any_raised_its_flag():
    store = HashStore()
    members = [joined(store, rank, 3) for rank in range(3)]

    def votes(rank):
        return [members[rank].vote(flag) for flag in (False, rank == 1, True, False)]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(votes, range(3))) == [[False, True, True, False]] * 3
    for member in reversed(members):
        member.close(finished=True)
