"""How rank 0's time and memory grow with the fleet: `python benchmarks/fleet.py [CASES]`.

Simulated ranks put parcels in a store in this process. Rank 0 takes them out, merges them and prints the table.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from torch.distributed import HashStore

from gradlint.report.display import Report
from gradlint.report.formats import layout, table
from gradlint.results import Comparison, Environment, Member, Result
from gradlint.scan.fleet.exchange import Collector, Label
from gradlint.scan.fleet.merge import encode, folds

FAULTY_RANK = 77


def results(cases: int, faulty: bool) -> list[Result]:
    """One case in 16 of one probe fails everywhere, and on the faulty rank some of another probe's do too."""
    found = []
    for number in range(cases):
        probe, rows = f"op{number % 75}", number // 75
        fails = (probe == "op0" or (faulty and probe == "op1")) and rows % 16 == 0
        verdict = {"status": "fail", "cause": "scaled", "message": "It is twice too large."} if fails else {}
        figures = (
            {"ratio": 2.0, "error": 1.0, "excess": 2.6e5} if fails else {"ratio": 1.0, "error": 1e-7, "excess": 0.1}
        )
        gradients = [Comparison(name=name, status=verdict.get("status", "pass"), **figures) for name in "xwb"]
        case = {"probe": probe, "target": "torch", "dtype": "float32", "params": {"rows": rows, "features": 48}}
        found.append(
            Result(id=f"{probe}/torch/float32/rows={rows}", **case, **{"status": "pass"} | verdict, gradients=gradients)
        )
    return found


def merge(size: int, sound: bytes, faulty: bytes, fold: bool) -> tuple[Report, str]:
    store = HashStore()
    collector = Collector(store, size, fold)
    for rank in range(size):
        environment = Environment(torch="2.14.1", device=f"cuda:{rank % 8}", libraries={"driver": "580.65"})
        member = Member(rank=rank, host=f"node{rank // 8}", environment=environment, finished=True)
        label = Label(member=member, last=True).model_dump_json().encode()
        store.set(f"parcel/{rank}/0", label + b"\n" + (faulty if rank == FAULTY_RANK else sound))
        if rank % 25 == 24:
            collector.sweep()
    collector.sweep()
    report = collector.merger.report()
    return report, layout.text(table.lines(report))


def measure(size: int, cases: int) -> str:
    fold = folds(size, cases)
    sound, faulty = (b"".join(encode(r, brief=fold) for r in results(cases, wrong)) for wrong in (False, True))
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    report, text = merge(size, sound, faulty, fold)
    seconds, grown = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    assert f"Only on rank {FAULTY_RANK} " in text
    return f"{size:5}  {seconds:7.1f}  {grown / 1024:8.0f}  {len(report.results):12,}  {len(text.splitlines()):5}"


def main() -> None:
    cases = int(sys.argv[1]) if sys.argv[1:] else 8000
    print(f"{cases:,} cases on each rank\nranks  seconds  peak MiB  results kept  lines", flush=True)
    for size in (250, 500, 1000):
        # A process of its own for each size, since a peak never comes down.
        with ProcessPoolExecutor(1) as fresh:
            print(fresh.submit(measure, size, cases).result(), flush=True)


if __name__ == "__main__":
    main()
