"""Carries results to rank 0 through torchrun's store, as JSON, and lets ranks wait for each other."""

from __future__ import annotations

import socket
import threading
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING

from gradlint.report.display import Report
from gradlint.results import Coverage, Environment, Member, Record, Result
from gradlint.scan.fleet.merge import Merger, encode, folds
from gradlint.scan.fleet.world import World
from gradlint.scan.runner.launcher import STARTUP_SECONDS

if TYPE_CHECKING:
    from torch.distributed import Store

# torchrun does not tell one node that another has died, so rank 0 gives up on a rank that is silent for this long.
SILENCE_SECONDS = 30.0
# The store refuses values over 8 MB.
_PARCEL_BYTES = 1 << 20
# What the store is asked to carry for the whole fleet, whatever its size.
_PARCELS_PER_SECOND = 500
_SHORTEST_PERIOD = 0.1


class Abandoned(Exception):
    """Some rank has stopped, so the ranks can no longer work together."""


class Label(Record):
    """The first line of a parcel. Results follow."""

    member: Member | None = None
    last: bool = False
    # The last parcel of an audit has this.
    coverage: Coverage | None = None
    # This is the next piece of an audit's trace.
    trace: str = ""


class Collector:
    """Rank 0's side: takes each rank's numbered parcels out of the store."""

    def __init__(self, store: Store, size: int, fold: bool) -> None:
        self.merger = Merger(size, fold)
        self._store = store
        self._next = [0] * size
        # The ranks that are still expected, with the seconds of silence that each has left.
        self.awaited = dict.fromkeys(range(size), STARTUP_SECONDS)
        self._swept = time.monotonic()

    def sweep(self) -> None:
        # A long gap means that this process was suspended, which is not the others' silence.
        now = time.monotonic()
        waited, self._swept = min(now - self._swept, SILENCE_SECONDS / 4), now
        for rank in list(self.awaited):
            self.awaited[rank] -= waited
            while self._store.check([key := f"parcel/{rank}/{self._next[rank]}"]):
                self._open(rank, self._store.get(key))
                self._store.delete_key(key)
            if self.awaited[rank] <= 0:
                if not self.merger.members[rank].finished:
                    self._store.set("abandoned", "")
                del self.awaited[rank]

    def _open(self, rank: int, parcel: bytes) -> None:
        first, _, results = parcel.partition(b"\n")
        label = Label.model_validate_json(first)
        self.merger.members[rank] = label.member or self.merger.members[rank]
        self.merger.add(rank, results)
        self.merger.traces[rank] += label.trace
        if label.coverage:
            self.merger.coverages.append(label.coverage)
        self._next[rank] += 1
        self.awaited[rank] = 0 if label.last else SILENCE_SECONDS


class Exchange:
    """One rank's side. A thread sends what has completed, and an empty parcel shows that the rank is alive."""

    def __init__(self, store: Store, world: World, cases: int) -> None:
        self.store, self.world = store, world
        self._fold = folds(world.size, cases)
        self._collector = Collector(store, world.size, self._fold) if world.rank == 0 else None
        self._period = min(max(_SHORTEST_PERIOD, world.size / _PARCELS_PER_SECOND), SILENCE_SECONDS / 4)
        self._member = Member(rank=world.rank, host=socket.gethostname())
        self._announced: Member | None = None
        self._outbox: deque[bytes] = deque()
        self._unsent_trace = ""
        self._parcels = self._votes = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._pump, daemon=True)
        self._thread.start()

    def announce(self, environment: Environment) -> None:
        self._member = self._member.model_copy(update={"environment": environment})

    def publish(self, result: Result) -> None:
        self._outbox.append(encode(result, brief=self._fold and self.world.rank > 0))

    def _send(self, closing: bool = False, coverage: Coverage | None = None) -> None:
        while True:
            results = bytearray()
            while self._outbox and len(results) < _PARCEL_BYTES:
                results += self._outbox.popleft()
            trace, self._unsent_trace = self._unsent_trace[:_PARCEL_BYTES], self._unsent_trace[_PARCEL_BYTES:]
            drained = len(results) < _PARCEL_BYTES and not self._unsent_trace
            # A rank has finished only once all its results are out.
            news = self._member if self._member is not self._announced and drained else None
            last = closing and drained
            label = Label(member=news, last=last, coverage=coverage if last else None, trace=trace)
            parcel = f"{label.model_dump_json(exclude_defaults=True)}\n{results.decode()}"
            self.store.set(f"parcel/{self.world.rank}/{self._parcels}", parcel)
            self._parcels, self._announced = self._parcels + 1, news or self._announced
            if drained:
                return

    def _pump(self) -> None:
        # The store dies with rank 0's node, and then nothing can be sent.
        with suppress(RuntimeError):
            while not self._closing.is_set():
                self._send()
                if self._collector:
                    self._collector.sweep()
                self._closing.wait(self._period)

    def vote(self, flag: bool) -> bool:
        """Waits until every rank has voted, and returns whether any raised its flag. Raises Abandoned."""
        self._votes += 1
        key, pause = f"vote/{self._votes}", 0.002
        try:
            # One counter holds both: arrivals below `size + 1`, and flags in multiples of it.
            tally = self.store.add(key, self.world.size + 2 if flag else 1)
            while tally % (self.world.size + 1) < self.world.size:
                if self.store.check(["abandoned"]):
                    raise Abandoned
                time.sleep(pause := min(2 * pause, self._period))
                tally = self.store.add(key, 0)
        except RuntimeError:
            raise Abandoned from None
        return tally > self.world.size

    def close(self, finished: bool, coverage: Coverage | None = None, trace: str | None = None) -> Report | None:
        """Returns the report on rank 0, which waits for the other ranks unless it was cut short or is interrupted."""
        self._closing.set()
        self._thread.join(SILENCE_SECONDS)
        self._member, self._unsent_trace = self._member.model_copy(update={"finished": finished}), trace or ""
        with suppress(RuntimeError):
            self._send(closing=True, coverage=coverage)
            if self._collector:
                with suppress(KeyboardInterrupt):
                    self._collect(float("inf") if finished else 0)
                # Ranks that were stopped along with this one are sending their last results.
                self._collect(2.0)
        return self._collector.merger.report() if self._collector else None

    def _collect(self, seconds: float) -> None:
        assert self._collector
        deadline = time.monotonic() + seconds
        self._collector.sweep()
        while self._collector.awaited and time.monotonic() < deadline:
            time.sleep(_SHORTEST_PERIOD)
            self._collector.sweep()
