import os
import signal

import psutil
import pytest

from gradlint.errors import InputError
from gradlint.scan.runner import Runner, launcher, outcomes
from gradlint.scan.runner.messages import THREAD_VARIABLES
from gradlint.scan.runner.outcomes import Limits


def pid(result):
    return int(result.note.split()[0])


def test_a_worker_is_reused_and_keeps_its_threads(runner, case):
    first, second = runner.run([case(number=1), case(number=2)])
    (third,) = runner.run([case(number=3)])
    assert pid(first) == pid(second) == pid(third) != os.getpid()
    assert int(first.note.split()[1]) == runner.environment.threads == min(2, psutil.cpu_count(logical=False))


def test_a_worker_on_a_large_server_takes_a_bounded_number_of_threads(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import torch; torch.set_num_threads(40)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    with Runner("cpu") as runner:
        assert runner.environment.threads == 16


def test_cases_that_share_a_reference_stay_together(runner, case, monkeypatch):
    monkeypatch.setattr(runner, "_workers", 2)
    runner.pool.ensure_workers(2)
    cases = [case(number=n, axes={"input.layout": layout}) for layout in ("sliced", "offset") for n in range(6)]
    finished = []
    report = runner.report(cases, on_result=finished.append, command="a command")
    assert [result.id for result in report.results] == [each.id for each in cases]
    assert report.ok and report.command == "a command"
    assert len(set(map(pid, finished))) == 2
    for worker in set(map(pid, finished)):
        numbers = [result.params["number"] for result in finished if pid(result) == worker]
        assert numbers[::2] == numbers[1::2]


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("segfault", "Segmentation fault"),
        ("abort", "free(): invalid pointer"),
        ("exit", "exited with status 0"),
        ("killed", "memory"),
    ],
)
def test_a_crash_is_an_error_that_names_its_case(runner, case, how, said):
    before, crashed, after = runner.report([case(number=1), case(how), case(number=2)]).results
    assert (before.status, crashed.status, crashed.cause, after.status) == ("pass", "error", "crashed", "pass")
    assert said in crashed.message and case(how).id in crashed.message


def test_a_failed_allocation_is_an_error(runner, case):
    refused, after = runner.run([case("allocate"), case()])
    assert (refused.status, after.status) == ("error", "pass")


def test_a_worker_whose_device_refuses_all_work_is_replaced(runner, case):
    before, asserted, after = runner.run([case(number=1), case("assert"), case(number=2)])
    assert (asserted.status, after.status) == ("error", "pass")
    assert "device-side assert" in asserted.message
    assert pid(before) != pid(after)


def test_a_case_that_ends_well_but_leaves_the_device_unusable_takes_the_blame(runner, case):
    asserted, after = runner.run([case("silent assert"), case()])
    assert (asserted.status, asserted.cause, after.status) == ("error", "crashed", "pass")


def test_a_crash_that_does_not_repeat_is_reported_but_not_blamed_on_its_case(runner, case):
    report = runner.report([case("corrupt"), case("victim")])
    _, victim, stray = report.results
    assert (victim.status, stray.probe, stray.status, report.ok) == ("pass", "worker", "error", False)
    assert case("corrupt").id in stray.message and case("victim").id in stray.message


def test_hangs_end_at_the_limit_and_a_probe_that_keeps_hanging_is_skipped(runner, case, monkeypatch):
    monkeypatch.setattr(outcomes, "_MOST_HANGS", 2)
    runner.limits = Limits(0.5)
    asleep, spinning, rest = runner.run([case("sleep"), case("spin"), case()])
    assert [(r.status, r.cause) for r in (asleep, spinning)] == [("error", "hung")] * 2
    assert rest.status == "skip" and "hung" in rest.message


def test_compiling_gets_a_longer_limit(case):
    assert Limits(5).seconds(case(axes={"compile": "inductor"})) > Limits(5).seconds(case()) == 5


def test_a_worker_killed_while_idle_costs_no_case(runner, case, wait_until):
    (first,) = runner.run([case()])
    os.kill(pid(first), signal.SIGKILL)
    wait_until(lambda: psutil.Process(pid(first)).status() == psutil.STATUS_ZOMBIE)
    assert runner.report([case()]).results[0].status == "pass"


def test_spawned_workers_are_quiet_survive_crashes_and_stop_on_sigterm(
    case, misbehaving_folder, monkeypatch, capfd, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text("print('a banner', end='', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(misbehaving_folder)
    monkeypatch.setattr(launcher, "CAN_FORK", False)
    cases = [case("segfault"), case("print"), case("sleep")]
    with Runner("cpu", workers=1) as runner:
        report = runner.report(cases, lambda result: result.status == "pass" and signal.raise_signal(signal.SIGTERM))
    assert [result.status for result in report.results] == ["error", "pass"]
    assert report.partial and not psutil.pid_exists(pid(report.results[1]))
    assert capfd.readouterr() == ("", "")


def test_a_torch_that_does_not_import_is_one_clear_line(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9 is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    with Runner() as runner, pytest.raises(InputError, match=r"could not start.*libcudnn\.so\.9 is missing"):
        runner.report([])


def test_workers_that_stop_starting_leave_errors_and_no_case_unaccounted(runner, case, monkeypatch):
    assert runner.environment.device == "cpu"
    runner.pool.stop_all()
    monkeypatch.setattr(runner.pool, "_setup", runner.pool._setup.model_copy(update={"device": "cuda:99"}))
    results = runner.report([case(number=1), case(number=2), case(world=2)]).results
    assert [(result.status, "cuda:99" in result.message) for result in results] == [("error", True)] * 3
