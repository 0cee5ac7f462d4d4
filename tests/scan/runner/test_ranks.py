import pytest

from gradlint.scan.runner import ranks
from gradlint.scan.runner.outcomes import Limits


def test_ranks_share_a_group_on_loopback_and_leave_none_behind(runner, case):
    cases = [case("listen", world=3), case(world=2), case(world=2, number=1)]
    three, first, second = runner.report(cases).results
    assert {three.status, first.status, second.status} == {"pass"}
    assert three.note.split()[2:] == ["True", "127.0.0.1"]
    assert first.note == second.note
    (alone,) = runner.run([case()])
    assert alone.note.split()[2] == "False"


@pytest.mark.parametrize(
    ("how", "rank", "status", "said"),
    [
        ("raise", 1, "error", "planted"),
        ("raise", 0, "error", "planted"),
        ("segfault", 1, "error", "rank 1 crashed"),
        ("skip", 1, "skip", "planted"),
    ],
)
def test_one_rank_that_stops_does_not_hang_the_others(runner, case, monkeypatch, how, rank, status, said):
    monkeypatch.setattr(ranks, "GRACE_SECONDS", 0.5)
    broken, after = runner.run([case(how, rank=rank, world=2), case(world=2)])
    assert (broken.status, after.status) == (status, "pass")
    assert said in broken.message


def test_a_rank_that_hangs_is_an_error(runner, case):
    runner.limits = Limits(1)
    (hung,) = runner.run([case("sleep", rank=1, world=2)])
    assert (hung.status, hung.cause, runner.pool.workers) == ("error", "hung", [])


def test_with_no_temporary_folder_only_cases_with_ranks_are_skipped(runner, case, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    results = runner.run([case("segfault"), case(), case(world=2)])
    assert [result.status for result in results] == ["error", "pass", "skip"]
