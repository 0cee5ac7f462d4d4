import os
import signal

import psutil
import pytest

from gradlint.device.backends import BACKENDS, Backend
from gradlint.errors import InputError
from gradlint.results import Environment
from gradlint.scan.runner import Runner, launcher, outcomes, scheduler
from gradlint.scan.runner.messages import THREAD_VARIABLES, Ready
from gradlint.scan.runner.outcomes import Limits
from gradlint.scan.runner.runner import worker_count
from tests.stand_in.launch import needs_stand_in, python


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
    cases = [case(number=n, axes={"input.layout": layout}) for layout in ("sliced", "offset") for n in range(1, 7)]
    cases.append(case())
    finished = []
    report = runner.report(cases, on_result=finished.append, command="a command")
    assert [result.id for result in report.results] == [each.id for each in cases]
    assert report.ok and report.command == "a command"
    assert len(set(map(pid, finished))) == 2
    for worker in set(map(pid, finished)):
        numbers = [result.params["number"] for result in finished if pid(result) == worker and result.axes]
        assert numbers[::2] == numbers[1::2]


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("segfault", "Segmentation fault" if os.name == "posix" else "0xC0000005"),
        ("abort", "free(): invalid pointer"),
        ("exit", "exited with status 0"),
        pytest.param("killed", "memory", marks=pytest.mark.posix),
    ],
)
def test_a_crash_is_an_error_that_names_its_case(runner, case, how, said):
    before, crashed, after = runner.report([case(number=1), case(how), case(number=2)]).results
    assert (before.status, crashed.status, crashed.cause, after.status) == ("pass", "error", "crashed", "pass")
    assert said in crashed.message and case(how).id in crashed.message


def test_a_failed_allocation_is_an_error(runner, case):
    refused, after = runner.run([case("allocate"), case(number=1)])
    assert (refused.status, after.status) == ("error", "pass")


def test_a_worker_whose_device_refuses_all_work_is_replaced(runner, case):
    before, asserted, after = runner.run([case(number=1), case("assert"), case(number=2)])
    assert (asserted.status, after.status) == ("error", "pass")
    assert "device-side assert" in asserted.message
    assert pid(before) != pid(after)


def test_a_case_that_ends_well_but_leaves_the_device_unusable_takes_the_blame(runner, case):
    asserted, after = runner.run([case("silent assert"), case(number=1)])
    assert (asserted.status, asserted.cause, after.status) == ("error", "crashed", "pass")


def test_a_crash_that_does_not_repeat_is_reported_but_not_blamed_on_its_case(runner, case):
    report = runner.report([case("corrupt"), case("victim")])
    _, victim, stray = report.results
    assert (victim.status, stray.probe, stray.status, report.ok) == ("pass", "worker", "error", False)
    assert case("corrupt").id in stray.message and case("victim").id in stray.message


def test_hangs_end_at_the_limit_and_a_probe_that_keeps_hanging_is_skipped(runner, case, monkeypatch):
    monkeypatch.setattr(outcomes, "_MOST_HANGS", 2)
    runner.limits = Limits(0.5)
    asleep, spinning, rest = runner.run([case("sleep"), case("spin"), case(number=1)])
    assert [(r.status, r.cause) for r in (asleep, spinning)] == [("error", "hung")] * 2
    assert rest.status == "skip" and "hung" in rest.message


@pytest.mark.parametrize("limit", ["_MOST_LOSSES", "_MOST_LOSSES_OVERALL"])
@pytest.mark.parametrize("how", ["exit", "assert"])
def test_cases_that_keep_costing_a_worker_are_given_up_with_one_reason(runner, case, monkeypatch, limit, how):
    monkeypatch.setattr(outcomes, limit, 2)
    hows = [how, "raise", how, how, how, "raise"]
    results = runner.report([case(each, number=number) for number, each in enumerate(hows, 1)]).results
    assert [result.status for result in results] == ["error"] * 4 + ["skip"] * 2
    assert results[-1].message == results[-2].message and "in a row" in results[-1].message


def test_a_worker_is_replaced_only_where_the_backend_keeps_each_shape(runner, case, monkeypatch):
    monkeypatch.setattr(scheduler, "CASES_PER_WORKER", 2)
    cases = [case(number=number) for number in range(6)]
    assert len({pid(result) for result in runner.run(cases)}) == 1
    monkeypatch.setitem(BACKENDS, "cpu", Backend("cpu", caches_by_shape=True))
    assert len({pid(result) for result in runner.run(cases)}) == 3


@pytest.mark.parametrize(
    ("device", "cores", "host_gib", "device_gib", "workers"),
    [
        ("cpu", 64, 128, None, 8),
        ("cpu", 4, 2, None, 2),
        ("cuda:0", 16, 128, 78, 8),
        ("cuda:0", 8, 128, 78, 4),
        ("cuda:0", 16, 128, 12, 3),
        ("cuda:0", 16, 128, 2, 2),
        ("cuda:0", 0, 128, 78, 1),
        ("mps:0", 10, 16, None, 2),
    ],
)
def test_the_number_of_workers_follows_cores_and_memory(device, cores, host_gib, device_gib, workers):
    ready = Ready(environment=Environment(torch="2", device=device), free_memory=device_gib and device_gib << 30)
    assert worker_count(ready, cores, host_gib << 30) == workers


def test_compiling_gets_a_longer_limit(case):
    assert Limits(5).seconds(case(axes={"compile": "inductor"})) > Limits(5).seconds(case()) == 5


@pytest.mark.posix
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


def test_a_worker_does_not_inherit_the_cpu_fallback(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import os; raise ImportError(os.environ.get('PYTORCH_ENABLE_MPS_FALLBACK'))")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    with Runner() as runner, pytest.raises(InputError, match="ImportError: None"):
        runner.report([])


@needs_stand_in
def test_a_device_that_runs_nothing_is_one_clear_line(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STAND_IN_FAULT", "no_kernel_image")
    ended = python("h100", "-m", "gradlint", "scan", "--profile", "quick")
    (line,) = ended.stderr.splitlines()
    assert (ended.returncode, ended.stdout) == (2, "") and "no kernel image" in line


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
