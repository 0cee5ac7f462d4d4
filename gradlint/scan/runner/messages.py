"""Defines the messages between the command and a worker. Each is one line of JSON, and Setup and Ready go first."""

from __future__ import annotations

from gradlint.results import Case, Environment, Flags, Record, Result

# A worker takes its thread count from these.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


class Setup(Record):
    device: str | None
    flags: Flags
    # Which device of its kind, where `device` does not say.
    local_rank: int = 0


class Ready(Record):
    environment: Environment | None = None
    # How many devices of this kind the machine has.
    devices: int = 1
    nccl: bool = False
    # Why the worker cannot start, where that is the user's input.
    refusal: str | None = None


class GroupRank(Record):
    """A worker's place among its ranks."""

    # The path of a FileStore; with `torchrun`, a prefix in torchrun's store.
    name: str
    rank: int
    size: int
    torchrun: bool = False
    # Every rank has a CUDA device of its own. NCCL refuses two ranks on one; gloo lets them share it.
    nccl: bool = False


class Request(Record):
    case: Case
    group: GroupRank | None = None


class Reply(Record):
    result: Result
    # False once the device refuses all work, as it does after a device-side assert.
    usable: bool = True
