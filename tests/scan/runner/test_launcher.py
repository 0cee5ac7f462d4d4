"""The real command, stopped from outside while its worker is stuck."""

import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from gradlint.report import store

pytestmark = pytest.mark.posix


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def stuck(tmp_path, command_env, wait_until):
    (tmp_path / "torch.py").write_text("raise SystemExit('this is not torch')")
    # Cases with ranks run last, so the first has finished by the time that the second is stuck.
    (tmp_path / "scan.yaml").write_text("probes: {misbehaving: {how: stuck, rank: 1, world: [1, 2]}}")
    arguments = [sys.executable, "-m", "gradlint", "scan", "--config", "scan.yaml", "--device", "cpu"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(arguments, cwd=tmp_path, env=command_env, **pipes) as command:
        try:
            wait_until(lambda: (tmp_path / "stuck").exists() or command.poll() is not None)
            yield command, command.children(recursive=True)
        finally:
            with suppress(psutil.NoSuchProcess):
                command.kill()


def test_ctrl_c_saves_a_partial_report_and_leaves_no_process(stuck, tmp_path, wait_until):
    command, descendants = stuck
    command.send_signal(signal.SIGINT)
    out, err = command.communicate(timeout=60)
    assert command.returncode == 130 and "PARTIAL" in out and "Traceback" not in err
    (report,) = map(store.load, tmp_path.glob(".gradlint/run-*.json"))
    assert report.partial and [result.status for result in report.results] == ["pass"]
    wait_until(lambda: not any(map(alive, descendants)), 10)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker that holds the GIL cannot notice")
def test_killing_the_command_leaves_no_orphan(stuck, wait_until):
    command, descendants = stuck
    assert "sleep" in [process.name() for process in descendants]
    command.kill()
    wait_until(lambda: not any(map(alive, descendants)), 30)
