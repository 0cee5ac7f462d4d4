"""Starts worker processes: forked from a server that has imported torch where that is safe, else spawned."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import psutil

import gradlint
from gradlint.device.backends import FALLBACK_VARIABLES

CAN_FORK = sys.platform == "linux"
STARTUP_SECONDS = 600.0

# Runs before anything is imported from the working folder, and loads the very gradlint that the parent loaded.
# In a process group of its own, Ctrl-C does not reach it. A session of its own would also escape the user's `nice`.
_BOOTSTRAP = """
import sys
_, module, init, packages, *sys.path = sys.argv
import importlib.util, os
if hasattr(os, "setpgid"):
    os.setpgid(0, 0)
spec = importlib.util.spec_from_file_location("gradlint", init, submodule_search_locations=packages.split(os.pathsep))
sys.modules["gradlint"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["gradlint"])
importlib.import_module(module).main()
"""
# Workers keep torch's threads, so that races can show. Idle threads must then sleep rather than spin.
_QUIET_THREADS = {"OMP_WAIT_POLICY": "PASSIVE", "KMP_BLOCKTIME": "0"}
# glibc then keeps freed tensors' pages, which spares page faults, and hands the history axis its dirty memory back.
_KEPT_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
WORKER_VARIABLES = _QUIET_THREADS | _KEPT_MEMORY


@dataclass(frozen=True)
class Process:
    pid: int
    requests: IO[bytes]
    replies: IO[bytes]
    # Whatever it prints.
    log: IO[bytes]
    # Kills it and its descendants, and returns its exit status as subprocess would.
    reap: Callable[[], int]


def _python(module: str, **streams: Any) -> subprocess.Popen[bytes]:
    # The working folder goes last, so that a user's own torch.py or random.py shadows nothing.
    path = sorted(map(os.path.abspath, sys.path), key=lambda entry: entry == os.getcwd())
    command = [sys.executable, "-c", _BOOTSTRAP, module, gradlint.__file__, os.pathsep.join(gradlint.__path__), *path]
    own_group = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    inherited = {name: value for name, value in os.environ.items() if name not in FALLBACK_VARIABLES}
    return subprocess.Popen(command, env=WORKER_VARIABLES | inherited, creationflags=own_group, **streams)


def kill_tree(process: subprocess.Popen[bytes]) -> int:
    with suppress(psutil.Error):
        for descendant in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()
    process.kill()
    return process.wait()


def _new_log() -> IO[bytes]:
    try:
        return tempfile.TemporaryFile()
    except OSError:
        # On a full or read-only disk, only the last output of a crashed worker is lost.
        return open(os.devnull, "r+b")


def _spawn(log: IO[bytes]) -> Process:
    child = _python("gradlint.scan.runner.worker", stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
    assert child.stdin and child.stdout
    return Process(child.pid, child.stdin, child.stdout, log, lambda: kill_tree(child))


class Launcher:
    """Creating one starts the import of torch, and does not wait for it."""

    def __init__(self) -> None:
        self._server: subprocess.Popen[bytes] | None = None
        if CAN_FORK:
            self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self._control.settimeout(STARTUP_SECONDS)
            with theirs:
                quiet = subprocess.DEVNULL
                self._server = _python("gradlint.scan.runner.forkserver", stdin=theirs, stdout=quiet, stderr=quiet)

    @property
    def forks(self) -> bool:
        return self._server is not None

    def start(self) -> Process:
        log = _new_log()
        if self._server:
            # The server leaves when forking is unsafe or torch does not import. A spawned worker can say why.
            with suppress(OSError):
                return self._fork(log)
            self.close()
        return _spawn(log)

    def _ask(self, pid: int, descriptors: list[int]) -> int:
        socket.send_fds(self._control, [json.dumps(pid).encode()], descriptors)
        answer = self._control.recv(64)
        if not answer:
            raise ConnectionError("the fork server has gone")
        return json.loads(answer)

    def _fork(self, log: IO[bytes]) -> Process:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            pid = self._ask(0, [theirs.fileno(), theirs.fileno(), log.fileno()])
            return Process(pid, ours.makefile("wb"), ours.makefile("rb"), log, lambda: self._reap(pid))

    def _reap(self, pid: int) -> int:
        try:
            return self._ask(pid, [])
        except OSError:
            # Workers die with their server, by SIGKILL.
            return -9

    def close(self) -> None:
        """Ends the server, and every worker that it forked."""
        if self._server:
            self._control.close()
            # A server that has workers exits by itself once it has reaped them. Any other may still be importing.
            with suppress(subprocess.TimeoutExpired, psutil.Error):
                self._server.wait(10 if psutil.Process(self._server.pid).children() else 0)
            kill_tree(self._server)
            self._server = None
