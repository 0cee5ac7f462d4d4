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
from pydantic import TypeAdapter

from gradlint.device.description import describe
from gradlint.device.discovery import device_count, resolve_device, start
from gradlint.device.flags import apply_flags
from gradlint.device.runtime import ask
from gradlint.errors import InputError, Unsupported, first_line
from gradlint.probes.registry import installed
from gradlint.results import Case, Cause, Record, Result
from gradlint.scan.runner.messages import THREAD_VARIABLES, GroupRank, Question, Ready, Reply, Request, Setup
from gradlint.scan.runner.outcomes import no_group
from gradlint.scan.runner.process_group import join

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


def _joined(case: Case, group: GroupRank, home: torch.device) -> tuple[Result, torch.device]:
    """Returns the answer to a request to join a group, and the device to examine from now on."""
    try:
        return Result(**dict(case), status="pass"), join(group, home)
    except Unsupported as reason:
        return Result(**dict(case), status="skip", message=str(reason)), home
    except Exception as error:
        return no_group(case, Cause.RAISED, first_line(error)), home


def _answer(case: Case, device: torch.device) -> Reply:
    from gradlint.scan.run_case import examine

    result = examine(case, device)
    # The device is tested after any status, or a device-side assert would be blamed on the next case.
    if _usable(device):
        return Reply(result=result)
    if result.status != "error":
        message = f"The device refused all work after this case. {result.message}".strip()
        result = result.model_copy(update={"status": "error", "cause": Cause.CRASHED, "message": message})
    return Reply(result=result, usable=False)


def _started_device(setup: Setup) -> torch.device:
    """Returns this worker's device once it has run an op. Raises InputError with torch's reason if it cannot."""
    device = resolve_device(setup.device)
    if device.type != "cpu" and ":" not in (setup.device or ""):
        device = torch.device(device.type, setup.local_rank % device_count(device.type))
    start(device)
    return device


def _free_memory(device: torch.device) -> int | None:
    try:
        free_and_total = ask(device, "mem_get_info")
    except RuntimeError:  # Some Intel GPUs cannot say.
        return None
    return free_and_total[0] if free_and_total else None


def main() -> None:
    _die_with_parent()
    _be_expendable()
    requests, replies = _take_streams()

    def send(message: Record) -> None:
        replies.write(message.model_dump_json(exclude_defaults=True).encode() + b"\n")
        replies.flush()

    setup = Setup.model_validate_json(requests.readline())
    apply_flags(setup.flags)
    try:
        device = _started_device(setup)
    except InputError as error:
        send(Ready(refusal=str(error)))
        return
    preload()
    from gradlint.native import where

    if torch.get_num_threads() > MOST_THREADS and not os.environ.keys() & THREAD_VARIABLES:
        torch.set_num_threads(MOST_THREADS)
    environment = describe(device).model_copy(update={"fixed_kernels": where(device)})
    send(Ready(environment=environment, devices=device_count(device.type), free_memory=_free_memory(device)))
    messages: TypeAdapter[Request | Question] = TypeAdapter(Request | Question)
    for line in requests:
        request = messages.validate_json(line)
        if isinstance(request, Question):
            from gradlint.scan.opinfo.answers import answer

            send(answer(request.about_opinfo, device))
        elif request.join:
            result, device = _joined(request.case, request.join, device)
            send(Reply(result=result))
        else:
            send(_answer(request.case, device))
