import pytest

from gradlint.probes.registry import installed
from gradlint.report.cause_advice import CAUSES
from gradlint.report.known_issues import entries, known_issue
from gradlint.results import Environment, Result

FINDING = Result(id="x", probe="roi_align", dtype="float32", status="fail", cause="over-accumulated")
MPS = Environment(torch="2.99.0", device="mps:0")


@pytest.mark.parametrize("entry", entries(), ids=lambda entry: entry.link)
def test_an_entry_names_only_what_exists(entry):
    assert entry.link.startswith("https://github.com/")
    assert set(entry.when.get("cause", ())) <= CAUSES.keys()
    for probe in map(installed().find, entry.probes):
        assert entry.when.keys() <= {"cause", "status", *probe.model_fields}
        assert set(entry.when.get("target", ())) <= set(probe.targets)


def test_a_measured_finding_matches_on_any_version():
    assert known_issue(FINDING, MPS).link == "https://github.com/pytorch/vision/pull/9510"


@pytest.mark.parametrize(
    "change", [{"status": "pass"}, {"status": "error"}, {"cause": "overflow"}, {"fault": "over-accumulation"}]
)
def test_nothing_else_matches(change):
    assert known_issue(FINDING.model_copy(update=change), MPS) is None


def test_rocm_is_told_from_cuda():
    finding = FINDING.model_copy(update={"probe": "layer_norm", "dtype": "float16", "cause": "low-precision sum"})
    assert known_issue(finding, Environment(torch="", device="cuda:0")) is None
    assert known_issue(finding, Environment(torch="", device="cuda:0", libraries={"rocm": "6.2"})).link.endswith(
        "140259"
    )
