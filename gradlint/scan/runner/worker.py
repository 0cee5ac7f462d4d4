"""The worker process: reads cases, examines them, and writes results."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import IO

import psutil
import torch

from gradlint.device.description import describe
from gradlint.device.discovery import device_count, resolve_device
from gradlint.device.flags import apply_flags
from gradlint.errors import InputError, Unsupported
from gradlint.probes.registry import installed
from gradlint.results import Cause, Record, Result
from gradlint.scan.runner.messages import THREAD_VARIABLES, Ready, Reply, Request, Setup
from gradlint.scan.runner.process_group import has_nccl, join, select

_PR_SET_PDEATHSIG = 1
# Some kernels wake every thread for each sample of a batch, which on a large server would pass for a hang.
MOST_THREADS = 16


def preload() -> None:
    """Imports what cases need, so that no case's time limit pays for it."""
    try:
        tempfile.gettempdir()
    except OSError:
        # Optimizers import torch's compiler, which does not import without a cache folder. It need only exist.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", os.getcwd())
    import_module("gradlint.scan.run_case")
    installed()
    for name in ("torch._dynamo", "torchvision"):
        try:
            import_module(name)
        except Exception:
            # The case that needs it imports it afresh, and reports why that fails.
            for partial in [loaded for loaded in sys.modules if loaded.startswith(f"{name}.")]:
                del sys.modules[partial]


def _die_with_parent() -> None:
    if sys.platform == "linux":
        # The kernel delivers this even to a worker that hangs while it holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        return
    parent = psutil.Process(os.getppid())

    def watch() -> None:
        parent.wait()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _be_expendable() -> None:
    """Makes the system kill a worker first when memory runs out, and turns off core files."""
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


def _take_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Takes standard input and output for messages, and sends whatever a workload prints to the log."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # Writes a newline first, because an import may have printed to this pipe without one.
    replies.write(b"\n")
    return requests, replies


def _usable(device: torch.device) -> bool:
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError:
        return False
    return True


def _answer(request: Request, home: torch.device) -> Reply:
    from gradlint.scan.run_case import examine

    try:
        device = join(request.group, home) if request.group else home
    except Unsupported as reason:
        return Reply(result=Result(**dict(request.case), status="skip", message=str(reason)))
    result = examine(request.case, device)
    # The device is tested after any status, or a device-side assert would be blamed on the next case.
    if _usable(device):
        return Reply(result=result)
    if result.status != "error":
        message = f"The device refused all work after this case. {result.message}".strip()
        result = result.model_copy(update={"status": "error", "cause": Cause.CRASHED, "message": message})
    return Reply(result=result, usable=False)


def main() -> None:
    _die_with_parent()
    _be_expendable()
    requests, replies = _take_streams()

    def send(message: Record) -> None:
        replies.write(message.model_dump_json(exclude_defaults=True).encode() + b"\n")
        replies.flush()

    setup = Setup.model_validate_json(requests.readline())
    try:
        device = resolve_device(setup.device)
    except InputError as error:
        send(Ready(refusal=str(error)))
        return
    count = device_count(device.type)
    if device.type != "cpu" and ":" not in (setup.device or ""):
        device = torch.device(device.type, setup.local_rank % count)
    preload()
    from gradlint.native import where

    if torch.get_num_threads() > MOST_THREADS and not os.environ.keys() & THREAD_VARIABLES:
        torch.set_num_threads(MOST_THREADS)
    apply_flags(setup.flags)
    select(device)
    environment = describe(device).model_copy(update={"fixed_kernels": where(device)})
    send(Ready(environment=environment, devices=count, nccl=has_nccl(device)))
    for line in requests:
        send(_answer(Request.model_validate_json(line), device))
