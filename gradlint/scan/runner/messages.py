"""Defines the messages between the command and a worker. Each is one line of JSON, and Setup and Ready go first."""

from __future__ import annotations

from gradlint.results import Case, Environment, Flags, Record, Result
from gradlint.scan.opinfo.messages import ListCases, PrintSample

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
    # The bytes that are free on the device, if it says.
    free_memory: int | None = None
    # Why the worker cannot start: the device is absent, or runs nothing.
    refusal: str | None = None


class GroupRank(Record):
    """A worker's place among its ranks."""

    # The path of a FileStore; with `torchrun`, a prefix in torchrun's store.
    name: str
    rank: int
    size: int
    torchrun: bool = False
    # No two ranks share a device, which NCCL and its relatives require.
    own_devices: bool = False


class Request(Record):
    case: Case
    # With this, the worker only joins the group. It answers `pass`, or else with the reason why `case` cannot run.
    join: GroupRank | None = None


class Question(Record):
    """Takes the place of a Request. The worker replies with an Answer."""

    about_opinfo: ListCases | PrintSample


class Reply(Record):
    result: Result
    # False once the device refuses all work, as it does after a device-side assert.
    usable: bool = True
