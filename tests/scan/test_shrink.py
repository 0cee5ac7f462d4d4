import pytest
import torch

from gradlint.probes.registry import installed
from gradlint.report.display import Report
from gradlint.results import Environment, Result
from gradlint.scan.cases import configured, make_case
from gradlint.scan.findings import with_onsets
from gradlint.scan.run_case import examine
from gradlint.scan.shrink import shrink


def for_real(cases):
    return [examine(case, torch.device("cpu")) for case in cases]


def searched(fails, axes=None, seconds=60, every_size=False, **settings):
    """The search for a made-up fault of layer norm, which shows where `fails(params and axes)`."""

    def run(cases):
        return [Result(**dict(case), status="fail" if fails(case.params | case.axes) else "pass") for case in cases]

    (finding,) = run([make_case(configured(installed().find("layer_norm"), settings), axes)])
    assert finding.status == "fail"
    return shrink([finding], run, seconds, every_size=every_size)[0]


def test_over_accumulation_starts_at_3_rois(examined):
    finding = examined("roi_align", {"grad_output.layout": "sliced"}, "over-accumulation", target="composed")
    onset = shrink([finding], for_real, 60)[0].onset()
    assert (onset.trigger, onset.complete) == ("from rois=3 (2 still passes)", True)
    assert onset.case.id == "roi_align/composed/float32/rois=3"


def test_only_the_conditions_that_matter_are_named():
    axes = {"grad_output.layout": "channels_last", "values": "large"}
    search = searched(lambda c: "grad_output.layout" in c and c["features"] > 1000, axes, features=4097, mean=3.0)
    assert search.onset().trigger == "only with a channels-last grad_output, from features=1001 (1000 still passes)"
    assert search.smallest.conditions == ("features=1001", "grad_output.layout=channels_last")


@pytest.mark.parametrize(
    ("fails", "settings", "trigger"),
    [
        (lambda c: True, {}, "even at rows=1"),
        (lambda c: c["features"] == 129, {"features": 129}, "at features=129 (128 and 130 pass)"),
        (lambda c: c["features"] == 4, {"features": 4}, "only with features=4 rather than 48, even at rows=1"),
    ],
)
def test_a_size_is_a_threshold_only_where_it_was_seen_to_be(fails, settings, trigger):
    assert searched(fails, **settings).onset().trigger == trigger


def test_a_reproducer_shrinks_every_size():
    search = searched(lambda c: c["rows"] >= 5 and c["features"] >= 7, every_size=True)
    assert (search.clear.params["rows"], search.clear.params["features"]) == (5, 7)


def test_out_of_time_it_claims_nothing():
    onset = searched(lambda c: True, seconds=0, rows=99).onset()
    assert (onset.trigger, onset.complete, onset.case.params["rows"]) == ("", False, 99)


def test_one_case_of_each_group_is_shrunk_and_no_verdict_changes(examined):
    results = [examined("roi_align", None, "over-accumulation", target="composed", rois=n) for n in (2, 64, 512)]
    report = Report(environment=Environment(torch="", device="cpu"), results=results, seconds=1000)
    shrunk = with_onsets(report, for_real).results
    assert [result.onset is not None for result in shrunk] == [False, False, True]
    assert [result.model_copy(update={"onset": None}) for result in shrunk] == results
