from junitparser import JUnitXml

from gradlint.report.baseline.compare import compare
from gradlint.report.formats import junit
from gradlint.results import Coverage


def parsed(report, changes=None):
    return JUnitXml.fromstring(junit.render(report, changes).encode())


def outcomes(xml):
    return {case.name: [type(outcome).__name__ for outcome in case.result] for suite in xml for case in suite}


def test_each_status_maps_to_its_element(mixed):
    xml = parsed(mixed)
    assert list(outcomes(xml).values()) == [[], ["Failure"], [], ["Error"], ["Skipped"]]
    assert (xml.tests, xml.failures, xml.errors, xml.skipped) == (5, 1, 1, 1)
    failure, warning = list(xml)[1]
    assert "gradlint repro embedding/torch/bfloat16/rows=4096" in failure.result[0].text
    assert warning.system_out.startswith("warn")


def test_names_are_unique(report, result):
    assert len(outcomes(parsed(report(result(), result(seed=1), result(seed=1))))) == 3


def test_an_unfinished_or_empty_run_is_not_green(report, result):
    for unchecked in report(result(), partial=True), report(result(status="skip")), report():
        assert parsed(unchecked).errors == parsed(unchecked, compare(unchecked, unchecked)).errors == 1


def test_with_a_baseline_only_new_failures_fail(report, result):
    old, new = report(result(status="fail"), result("sgd")), report(result(status="fail"), result("sgd", "fail"))
    assert list(outcomes(parsed(new, compare(old, new))).values()) == [["Skipped"], ["Failure"]]


def test_users_text_stays_text(hostile):
    case = next(iter(next(iter(parsed(hostile)))))
    assert "</script><img" in case.result[0].message and "]]> &amp; \\x1b" in case.name


def test_a_case_that_the_baseline_judged_and_now_skips_is_an_error(report, result):
    old = report(result(), result("sgd"), result("conv", "skip"))
    new = report(result(), result("sgd", "skip"), result("conv", "skip"))
    assert list(outcomes(parsed(new, compare(old, new))).values()) == [[], ["Error"], ["Skipped"]]


def test_an_audit_that_left_a_gradient_unjudged_is_not_green(report, result):
    def audit(unjudged):
        counts = {"steps": 1, "checked_steps": 1, "calls": 2, "checked": 1, "backward_calls": 2, "backward_checked": 1}
        coverage = Coverage(**counts, backward_passes=1, unjudged=unjudged)
        return report(result()).model_copy(update={"coverage": coverage})

    assert (parsed(audit(0)).errors, parsed(audit(1)).errors) == (0, 1)
    assert parsed(audit(1), compare(audit(1), audit(1))).errors == 0


def test_a_scan_whose_ranks_could_not_connect_is_not_green(report, result):
    assert parsed(report(result(), result("ddp", "skip", cause="raised"))).errors == 1
