"""The reports of several processes become one."""

from gradlint.audit.processes.journal import Entry
from gradlint.audit.processes.merge import merged
from gradlint.report.display import Report
from gradlint.results import Coverage, Environment, Result


def entry(passes, rank=None, status="pass", unjudged=(), state="done"):
    counts = {"calls": 1, "checked": 1, "backward_calls": 1, "backward_checked": 1, "weights": 10, "judged_weights": 10}
    coverage = Coverage(
        steps=passes, checked_steps=0, backward_passes=passes, unjudged=len(unjudged), not_judged=unjudged, **counts
    )
    result = Result(id="run/linear", probe="run", op="linear", dtype="float32", status=status)
    report = Report(environment=Environment(torch="2", device="cpu"), results=(result,), coverage=coverage)
    return Entry(pid=7, command="python train.py", state=state, rank=rank, reports=(report,))


def test_one_process_with_an_unjudged_call_spoils_the_run():
    report = merged([entry(3), entry(5, unjudged=("Kernel",))], ())
    coverage = report.coverage
    assert not report.ok
    assert (coverage.steps, coverage.weights, coverage.unjudged, coverage.not_judged) == (5, 10, 1, ("Kernel",))


def test_a_parent_that_does_not_train_counts_only_by_its_findings():
    assert merged([entry(0), entry(3)], ()).ok and not merged([entry(0), entry(0)], ()).ok
    report = merged([entry(0, status="fail"), entry(3, rank=0)], ())
    assert [(result.rank, result.status) for result in report.results] == [(0, "pass"), (1, "fail")]


def test_each_process_has_a_rank_of_its_own():
    report = merged([entry(1), entry(1, rank=2, status="fail"), entry(1, rank=2), entry(1, rank=0)], ())
    assert [member.rank for member in report.fleet] == [0, 1, 2, 3]
    assert [result.rank for result in report.findings] == [2]
    assert "train.py, pid 7" in " ".join(str(report).split())


def test_a_lost_process_can_be_ignored():
    entries = [entry(3), Entry(pid=None, command="python -I tool.py", state="unfollowed", reason="it is isolated")]
    assert not merged(entries, ()).ok and merged(entries, ("subprocess",)).ok
