import math

from gradlint.audit.coverage.call_site import ATTEMPTS, CallSite, Job
from gradlint.audit.coverage.queue import CheckQueue


def add(queue, ran, op, status="pass", *, has_backward=False, urgent=False):
    site, use = queue.count_use(op, lambda: CallSite(op, "float32", "4", has_backward=has_backward))
    queue.add(Job(site, site.location, queue.step, lambda: ran.append(op) or {"status": status}, use, urgent))
    return site


def test_urgent_jobs_go_first_and_then_calls_with_a_backward():
    queue, ran = CheckQueue(), []
    add(queue, ran, "forward")
    add(queue, ran, "backward", has_backward=True)
    add(queue, ran, "nan", urgent=True)
    queue.run_jobs(math.inf)
    assert ran == ["nan", "backward", "forward"] and not queue.jobs


def test_with_no_time_one_job_runs_on_each_later_step():
    queue, ran = CheckQueue(), []
    add(queue, ran, "first")
    add(queue, ran, "second")
    for expected in ([], ["first"], ["first", "second"]):
        queue.run_jobs(0)
        assert ran == expected
        queue.step += 1


def test_a_site_is_wanted_once_in_each_round():
    queue = CheckQueue()
    assert queue.wants("op")
    add(queue, [], "op")
    queue.end_pass()
    assert not queue.wants("op")
    queue.run_jobs(math.inf)
    assert not queue.wants("op")
    queue.new_round(all_sites=True)
    assert queue.wants("op")


def test_a_site_runs_out_of_attempts_and_reports_why():
    site = CallSite("op")
    for _ in range(ATTEMPTS):
        site.try_again("an overflow", uses_attempt=False)
        assert site.is_due
        site.try_again("only zeros", uses_attempt=True)
    assert not site.is_due and (site.result().status, site.result().message) == ("skip", "only zeros")


def test_a_finding_is_replaced_only_by_a_worse_one():
    site, kept = CallSite("op"), []
    for step, status in enumerate(["pass", "warn", "pass", "fail", "fail", "warn"]):
        site.record({"status": status}, site.location, step)
        kept.append(site.result().params["step"])
    assert kept == [0, 1, 1, 3, 3, 3]


def test_a_pass_of_the_forward_alone_does_not_cover_a_backward():
    queue = CheckQueue()
    add(queue, [], "op", has_backward=True)
    queue.run_jobs(math.inf)
    assert [result.status for result in queue.results()] == ["skip"] and queue.coverage(1).checked == 0


def test_a_line_that_was_checked_under_no_grad_still_gets_a_turn_for_its_backward():
    def is_admitted(differentiable):
        queue, first = CheckQueue(), CallSite("linear", "float32", "4x8")
        queue.admit(first, differentiable=False)
        first.record({"status": "pass"}, first.location, 1)
        queue.backward_passes, queue.only_retries = 1, True
        return queue.admit(CallSite("linear", "float32", "6x8"), differentiable)

    assert (is_admitted(False), is_admitted(True)) == (False, True)
