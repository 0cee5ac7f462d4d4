"""A probe that really crashes, hangs and prints. Workers load it through an entry point."""

import ctypes
import os
import signal
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

from gradlint.probes import Input, Probe, Unsupported, Workload

corrupted = False


def refuse(*args, **kwargs):
    raise RuntimeError("CUDA error: device-side assert triggered")


def misbehave(how):
    global corrupted
    import torch

    if how == "segfault" or (how == "victim" and corrupted):
        if os.name == "nt":
            # There ctypes turns an access violation into an exception, so this exits with the status of one.
            os._exit(0xC0000005 - 2**32)
        ctypes.string_at(0)
    elif how == "corrupt":
        corrupted = True
    elif how == "abort":
        os.write(2, b"free(): invalid pointer\n")
        os.abort()
    elif how == "exit":
        os._exit(0)
    elif how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "allocate":
        torch.empty(1 << 60, dtype=torch.uint8)
    elif how == "assert":
        torch.ones = torch.randn = refuse
        refuse()
    elif how == "silent assert":
        # As when the assert strikes in a run whose failure is no verdict, and so is not raised.
        sys.modules["gradlint.scan.runner.worker"]._usable = lambda device: False
    elif how == "raise":
        raise ValueError("planted")
    elif how == "skip":
        raise Unsupported("planted")
    elif how == "sleep":
        time.sleep(1000)
    elif how == "stuck":
        # With a child of its own, as when compiling, and holding the GIL.
        subprocess.Popen(["sleep", "1000"])
        Path("stuck").touch()
        ctypes.PyDLL(None).sleep(1000)
    elif how == "spin":
        while True:
            pass
    elif how == "print":
        print("stray print", flush=True)
        os.write(1, b"stray write\n")
        warnings.warn("stray warning", stacklevel=1)
        sys.stdin.read()


@contextmanager
def before(device, how, rank):
    import torch
    import torch.distributed as dist

    if how == "mark":
        Path(f"mark-{os.environ['RANK']}").touch()
    if rank in (-1, dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))):
        misbehave(how)
    listening = (
        {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"} if how == "listen" else ()
    )
    yield f"{os.getpid()} {torch.get_num_threads()} {dist.is_initialized()} {' '.join(listening)}".strip()


def double(input, wrong):
    # The value of 2 * input, and where it is wrong the gradient of 3 * input.
    return 2 * input + wrong * (input - input.detach())


def total(grad_output):
    import torch.distributed as dist

    mine = grad_output[dist.get_rank()].clone()
    dist.all_reduce(mine)
    return {"sum": mine}


class Misbehaving(Probe):
    """Does as it is told."""

    name = "misbehaving"
    dtypes = ("float32",)

    how: str = "well"
    # Of the rank that misbehaves; -1 is every rank.
    rank: int = -1
    world: int = 1
    number: int = 0

    @property
    def ranks(self):
        return self.world

    def at_ranks(self, count):
        return self.model_copy(update={"world": count})

    def workload(self):
        prepare = partial(before, how=self.how, rank=self.rank)
        if self.world > 1:
            inputs = {"grad_output": Input((self.world, 8), grad=False)}
            return Workload(total, inputs, reference=lambda grad_output: {"sum": grad_output.sum(0)}, prepare=prepare)
        wrong = self.how == "wrong" and self.rank in (-1, int(os.environ.get("RANK", 0)))
        return Workload(
            partial(double, wrong=wrong), {"input": Input((64,))}, reference=lambda input: 2 * input, prepare=prepare
        )


PROBES = [Misbehaving]
