"""Imports torch once, then forks workers on request. It runs no op, so it holds no thread pool and no device.

Requests arrive on standard input: 0 with three descriptors forks a worker and answers with its pid, and a pid kills
that worker and answers with its exit status.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path

# Any other open file under /dev is taken for an accelerator's driver.
_HARMLESS = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/tty", "/dev/pts/", "/dev/shm/")


def _driver_is_open() -> bool:
    """Returns whether an import has started an accelerator's runtime, which would not survive a fork."""
    paths = map(os.path.realpath, Path("/proc/self/fd").iterdir())
    return any(path.startswith("/dev/") and not path.startswith(_HARMLESS) for path in paths)


def _fork(control: socket.socket, descriptors: list[int]) -> int:
    from gradlint.scan.runner import worker

    pid = os.fork()
    if pid:
        for descriptor in descriptors:
            os.close(descriptor)
        return pid
    try:
        os.setpgid(0, 0)
        control.detach()
        for stream, descriptor in enumerate(descriptors):
            os.dup2(descriptor, stream)
            os.close(descriptor)
        worker.main()
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(1)


def _reap(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    # Its group holds any compiler that it started.
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main() -> None:
    # Imported objects are never freed, so collecting them would only cost time and copy their pages in every worker.
    gc.disable()
    # Lets an import ask whether there is a GPU without starting CUDA.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    from gradlint.scan.runner import worker

    worker.preload()
    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    gc.freeze()
    gc.enable()
    control = socket.socket(fileno=0)
    workers: set[int] = set()
    with suppress(OSError):
        while not _driver_is_open():
            request, descriptors, _, _ = socket.recv_fds(control, 64, 3)
            if not request:
                break
            if pid := json.loads(request):
                workers.remove(pid)
                answer = _reap(pid)
            else:
                answer = _fork(control, descriptors)
                workers.add(answer)
            control.send(json.dumps(answer).encode())
    # The parent has closed its end, or has been killed.
    for pid in workers:
        _reap(pid)
    os._exit(0)
