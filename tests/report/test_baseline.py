import json

import pytest

from gradlint.report.baseline.compare import compare
from gradlint.report.formats import diff, layout
from gradlint.results import Comparison


def kinds(old, new):
    return [change.kind for change in compare(old, new).changes]


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (("fail", 400), ("fail", 700), []),
        (("pass", 7.5), ("warn", 8.5), []),
        (("warn", 8.5), ("pass", 7.5), []),
        (("warn", 90), ("fail", 110), []),
        (("pass", 1), ("fail", 400), ["new"]),
        (("pass", 1), ("warn", 20), ["new"]),
        (("pass", 1), ("error", 0), ["new"]),
        (("skip", 0), ("fail", 400), ["new"]),
        (("warn", 20), ("fail", 400), ["worse"]),
        (("fail", 400), ("pass", 1), ["fixed"]),
        (("fail", 400), ("warn", 20), ["better"]),
        (("fail", 400), ("skip", 0), ["unchecked"]),
        (("error", 0), ("error", 0), []),
    ],
)
def test_one_case(report, result, before, after, expected, seed):
    old, new = result(status=before[0], excess=before[1]), result(status=after[0], excess=after[1], seed=seed)
    assert kinds(report(old), report(new)) == expected


def test_a_nan_is_worse_than_any_number(report, result):
    assert kinds(report(result(status="fail")), report(result(status="fail", tensor={"nan": 1}))) == ["worse"]


def test_a_crash_is_not_a_fix(report, result):
    assert kinds(report(result(status="fail")), report(result(status="error"))) == ["new", "unchecked"]


def test_findings_match_on_probe_dtype_and_cause_and_not_on_params(report, result):
    old = report(result(status="fail", conditions=("rows=4096",)))
    assert compare(old, report(result(status="fail", conditions=("rows=8192",)))).regressions == []
    for other in {"probe": "index"}, {"dtype": "float16"}, {"cause": "scaled"}:
        assert compare(old, report(result(status="fail", conditions=("rows=8192",), **other))).regressions


def test_a_known_finding_does_not_hide_a_case_that_used_to_pass(report, result):
    known, broken = result(status="fail", conditions=("rows=4096",)), result(status="fail")
    changes = compare(report(known, result()), report(known, broken))
    assert [change.kind for change in changes.changes] == ["worse"] and [r.result for r in changes.regressions] == [
        broken
    ]


@pytest.mark.parametrize(("seed", "threads"), [(1, 2), (0, 8)])
def test_on_other_values_a_known_fault_may_move_between_cases_and_causes(report, result, seed, threads):
    old = report(result(status="fail", conditions=("rows=9",)), result())
    moved = report(result(conditions=("rows=9",), seed=seed), result(status="fail", seed=seed), threads=threads)
    renamed = report(result(status="fail", conditions=("rows=9",), cause="scaled", seed=seed), threads=threads)
    assert kinds(old, moved) == kinds(old, renamed) == []


def test_garbage_is_no_change_whatever_its_size_or_cause(report, result):
    def wrong(error, cause, **fields):
        return result(status="fail", excess=error * 1e3, cause=cause, **fields)

    first, second = report(wrong(2e28, "garbage values"), result(conditions=("rows=2",))), report(wrong(1.8, "scaled"))
    moved = report(wrong(1e9, "layout-dependent"), result(status="fail", conditions=("rows=2",), tensor={"nan": 4}))
    assert kinds(first, second) == kinds(second, first) == []
    assert compare(first, moved).regressions == []
    assert compare(report(wrong(0.02, "low-precision sum")), first).regressions
    assert compare(first, report(wrong(0.1, "scaled", conditions=("rows=2",)))).regressions


@pytest.mark.parametrize(("again", "expected"), [("pass", []), ("fail", ["new"])])
def test_a_finding_on_another_seed_is_confirmed_on_the_baselines(report, result, again, expected):
    old, finding = report(result(seed=3)), result(status="fail", seed=7)
    assert [(case.id, case.seed) for case in compare(old, report(finding)).to_recheck()] == [(finding.id, 3)]
    confirmed = report(finding, result(status=again, seed=3))
    assert kinds(old, confirmed) == expected and compare(old, confirmed).to_recheck() == []


def test_a_finding_on_another_thread_count_is_confirmed_on_the_baselines(report, result):
    old, finding = report(result()), result(status="fail")
    assert [case.id for case in compare(old, report(finding, threads=1)).to_recheck()] == [finding.id]
    assert kinds(old, report(finding, result(status="fail", threads=2), threads=1)) == ["new"]
    changes = compare(old, report(finding, result(threads=2), threads=1))
    assert changes.changes == [] and "only on a seed or thread count" in diff.as_markdown(changes)


def test_a_fault_that_a_fix_uncovers_is_not_new(report, result):
    masked = result(status="fail", excess=9000, cause="wrong step", conditions=("layout=sliced",))
    uncovered = result(status="fail", excess=900, cause="layout-dependent", conditions=("layout=sliced",))
    old = report(result(status="fail", cause="wrong step"), masked, torch="2.11.0")
    assert kinds(old, report(result(), uncovered)) == ["fixed"]


def test_a_fault_in_one_target_does_not_excuse_another(report, result):
    old = report(result(status="fail", target="fused"), result(target="loop"))
    new = report(result(status="fail", target="fused", seed=1), result(status="fail", target="loop", seed=1))
    assert [r.result.target for r in compare(old, new).regressions] == ["loop"]


def test_every_format_shows_changes_environment_and_lost_cases(report, result):
    old = report(result(status="fail"), result("conv"), result("sgd"), torch="2.11.0", libraries={"mkl": "1"})
    new = report(result(), result("conv", "skip"), result("sgd", "fail"), libraries={"mkl": "2"})
    changes = compare(old, new)
    shown = " ".join(layout.text(diff.lines(changes)).split())
    assert "torch: 2.11.0 -> 2.14.1 mkl: 1 -> 2" in shown
    assert (
        "fixed embedding/torch in float32: low-precision sum, in 1 case: weight was fail (error 0.4), now pass" in shown
    )
    assert "skipped conv/torch (1 case): judged before, and now skipped" in shown
    assert "| torch | 2.11.0 | 2.14.1 |" in diff.as_markdown(changes) and "**new** sgd" in diff.as_markdown(changes)
    data = json.loads(diff.as_json(changes))
    found = [(c["kind"], c["probe"], c["old"]["status"], c["new"]["status"]) for c in data["changes"]]
    assert found == [("new", "sgd", "pass", "fail"), ("fixed", "embedding", "fail", "pass")]
    assert data["no_longer_judged"] == ["conv/torch/float32/rows=1"]
    assert data["newly_skipped"] == data["no_longer_judged"] and "**skipped** conv" in diff.as_markdown(changes)


def with_input_gradient(finding, status="pass", **figures):
    figures = {"ratio": 1.0, "error": 0.002, "excess": 1.0} | figures
    gradients = (*finding.gradients, Comparison(name="input", status=status, **figures))
    return finding.model_copy(update={"gradients": gradients})


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    "known",
    [{"excess": 900}, {"tensor": {"nan": 3}}, {"cause": "garbage values", "tensor": {"error": 1e30}}],
    ids=["large", "nan", "garbage"],
)
@pytest.mark.parametrize("fault", [{"ratio": 0, "error": 1}, {"ratio": 1.3, "error": 0.3}, {"nan": 1, "error": None}])
def test_a_known_fault_in_one_tensor_does_not_cover_another(report, result, known, fault, seed):
    old = with_input_gradient(result(status="fail", **known))
    new = with_input_gradient(result(status="fail", seed=seed, **known), "fail", excess=300, **fault)
    changes = compare(report(old), report(new))
    assert [(change.kind, change.tensor) for change in changes.changes] == [("worse", "input")]
    assert "input was pass (error 2.0e-3), now fail" in diff.as_markdown(changes)


def test_a_new_warning_beside_a_known_failure_is_only_a_warning(report, result):
    old = with_input_gradient(result(status="fail"), error=1e-4)
    new = with_input_gradient(result(status="fail"), "warn", excess=20)
    assert [regression.status for regression in compare(report(old), report(new)).regressions] == ["warn"]


def test_zeros_are_worse_than_a_known_large_error(report, result):
    old = result(status="fail", tensor={"ratio": 0.5, "error": 0.5})
    new = result(status="fail", tensor={"ratio": 0, "error": 1})
    assert kinds(report(old), report(new)) == ["worse"] and kinds(report(new), report(new)) == []


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("before", ["pass", "warn", "fail", "skip"])
def test_the_same_error_under_another_budget_is_no_change(report, result, before, seed):
    tensor = Comparison(name="weight", status=before, ratio=1.0, error=0.004, excess=5)
    old = report(result(status=before, gradients=(tensor,)))
    new = report(result(status="fail", cause="scaled", excess=4000, tensor={"error": 0.004}, seed=seed))
    assert compare(old, new).regressions == compare(new, old).regressions == []


def test_a_fault_in_a_few_elements_shows_in_the_excess_where_the_budget_is_the_same(report, result):
    old, new = result(tensor={"error": 0.002}), result(status="fail", excess=300, tensor={"error": 0.0022})
    assert kinds(report(old), report(new)) == ["new"]
    assert kinds(report(old, gradlint="0.0.1"), report(new)) == []
    assert kinds(report(old), report(new, result("relu", tensor={"examined": 1.0}))) == []


@pytest.mark.parametrize(
    ("before", "expected"), [(("pass", 1), ["new"]), (("fail", 300), []), (("fail", 20), ["worse"])]
)
def test_a_gradient_that_should_be_zero_is_compared_by_excess(report, result, before, expected):
    zero = {"ratio": None, "error": None}
    old, new = result(status=before[0], excess=before[1], tensor=zero), result(status="fail", tensor=zero)
    assert kinds(report(old), report(new)) == expected


def test_which_skips_are_new(report, result):
    def skipped(old, *new):
        return [skip.seed for skip in compare(report(*old), report(*new)).newly_skipped]

    skip, other_skip = result(status="skip"), result(status="skip", seed=1)
    assert skipped([result()], skip) == skipped([result(status="fail")], skip) == [0]
    assert skipped([result(), result(seed=1)], result(), other_skip) == [1]
    assert skipped([result(rank=0), result(rank=1)], result(rank=0), result(status="skip", rank=1)) == [0]
    assert skipped([skip], skip) == skipped([], skip) == skipped([result()]) == []
    assert skipped([result(), other_skip], result(), other_skip) == []
    assert skipped([result(status="warn", cause="ill-conditioned")], skip) == []


def test_a_skip_on_another_seed_is_rechecked_on_the_baselines(report, result):
    old, skip = report(result()), result(status="skip", seed=1)
    assert [case.seed for case in compare(old, report(skip)).to_recheck()] == [0]
    assert compare(old, report(skip, result())).newly_skipped == []
