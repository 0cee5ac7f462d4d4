"""However the script ends, its report is saved and printed, and decides the exit status."""

import os
import signal
import subprocess
import sys
import time

import pytest

from gradlint.report import store

pytestmark = pytest.mark.posix
FAULTY = "import os, sys, threading, training\ntraining.train(factor=2.0)\n"


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os._exit(0)", 1),
        ("sys.exit(256)", 1),
        ("threading.Thread(target=os._exit, args=[7]).start(); threading.Event().wait()", 7),
        ("os.chdir('/'); os.execlp('true', 'true')", 1),
    ],
)
def test_a_finding_outlives_the_script(run, ending, status):
    done = run(FAULTY + ending)
    assert (done.status, done.findings) == (status, {(None, "Scale")})
    assert f"Exit status {status}" in done.stdout


def test_a_script_that_starts_itself_again_is_followed(run):
    source = """
import os, sys
if "AGAIN" not in os.environ:
    os.execve(sys.executable, sys.orig_argv, {**os.environ, "AGAIN": "1"})
import torch
torch.ones(3, requires_grad=True).sin().sum().backward()
"""
    done = run(source)
    assert (done.status, done.report.coverage.backward_checked) == (0, 2)


@pytest.mark.parametrize(
    ("numbers", "start"),
    [
        (["SIGINT"] * 20, ""),
        (["SIGHUP"], ""),
        (["SIGTERM"], "import os, sys\nsys.argv[1:] or os.execl(sys.executable, sys.executable, __file__, 'again')\n"),
    ],
    ids=["repeated Ctrl-C", "hangup", "terminated after an exec"],
)
def test_signals_leave_a_partial_report(script, numbers, start):
    def with_default_signals():
        for name in numbers:
            signal.signal(signal.Signals[name], signal.SIG_DFL)

    command = script(start + FAULTY + "print('ready', flush=True)\nthreading.Event().wait()", "--at", "1")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=with_default_signals) as process:
        assert process.stdout.readline() == "ready\n"
        for name in numbers:
            process.send_signal(signal.Signals[name])
            time.sleep(0.003)
        assert "PARTIAL" in process.stdout.read()
    assert process.returncode in (128 + signal.Signals[name], -signal.Signals[name])
    assert [result.op for result in store.load(store.saved()[0]).findings] == ["Scale"]


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse such a name")
def test_a_file_name_that_is_not_utf8_is_escaped(run):
    done = run(
        "import torch\ntorch.ones(3, requires_grad=True).sin().sum().backward()", name=os.fsdecode(b"caf\xe9.py")
    )
    assert done.status == 0 and "caf\\udce9.py:2" in {result.source for result in done.report.results}
