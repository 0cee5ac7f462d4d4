import pytest

from gradlint.cli.exits import FailOn, outcome
from gradlint.scan.runner import Runner, ranks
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
    results = runner.report([case("segfault"), case(number=1), case(world=2)]).results
    assert [result.status for result in results] == ["error", "pass", "skip"]


@pytest.mark.parametrize(
    ("replacement", "cause", "said"),
    [
        ("raise RuntimeError('unsupported gloo device')", "raised", "unsupported gloo device"),
        ("os._exit(7)", "crashed", "exited with status 7"),
        ("time.sleep(1000)", "hung", "gave no answer"),
    ],
)
def test_a_group_that_cannot_start_is_tried_once_and_is_not_ok(
    case, misbehaving_folder, monkeypatch, tmp_path, replacement, cause, said
):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time, torch.distributed as dist\n"
        "def init_process_group(*args, rank, **kwargs):\n"
        f"    open(os.path.join({str(tmp_path)!r}, f'joined-{{rank}}-{{os.getpid()}}'), 'w')\n"
        f"    {replacement}\n"
        "dist.init_process_group = init_process_group"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(misbehaving_folder)
    monkeypatch.setattr(ranks, "JOIN_SECONDS", 1)
    with Runner("cpu", timeout=1, workers=1) as runner:
        report = runner.report([case(), *(case(world=size, number=n) for size in (2, 3) for n in range(3))])
    alone, *ranked = report.results
    assert {(result.status, result.cause, result.message) for result in ranked} == {("skip", cause, ranked[0].message)}
    assert said in ranked[0].message and len(list(tmp_path.glob("joined-*"))) <= 2
    assert (alone.status, report.ok, outcome(report, FailOn.fail).status) == ("pass", False, 3)
