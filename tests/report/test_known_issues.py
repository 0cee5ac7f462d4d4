import pytest

from gradlint.probes.registry import installed
from gradlint.report.cause_advice import CAUSES
from gradlint.report.known_issues import entries, known_issue
from gradlint.report.stock.kinds import kinds
from gradlint.results import OPINFO, Environment, Result

FINDING = Result(id="x", probe="roi_align", dtype="float32", status="fail", cause="over-accumulated")
MPS = Environment(torch="2.99.0", device="mps:0")


@pytest.mark.parametrize("entry", entries(), ids=lambda entry: entry.link)
def test_an_entry_names_only_what_exists(entry):
    assert entry.link.startswith("https://github.com/")
    assert set(entry.when.get("cause", ())) <= CAUSES.keys()
    if entry.when.get("target") == (OPINFO,):
        assert set(entry.probes) <= {name for kind in kinds().values() if kind.is_of_opinfo for name in kind.probes}
        return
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


MISALIGNED = {"probe": "attention", "target": "efficient", "status": "error", "cause": "raised"}


@pytest.mark.parametrize(
    ("backend", "change", "number"),
    [
        ("rocm", {"probe": "rms_norm", "cause": "NaN from finite values"}, "183861"),
        ("rocm", {"probe": "layer_norm", "cause": "garbage values"}, "183861"),
        ("cuda", {"probe": "gather", "dtype": "bfloat16", "cause": "low-precision sum"}, "84981"),
        ("cuda", {"probe": "gather", "dtype": "float32", "cause": "low-precision sum"}, None),
        ("cuda", MISALIGNED | {"message": "AcceleratorError: CUDA error: misaligned address"}, "183484"),
        ("cuda", MISALIGNED | {"message": "AcceleratorError: CUDA error: an illegal memory access"}, None),
        ("cuda", {"probe": "copy", "target": "peer", "cause": "zeroed or dropped"}, "84803"),
        ("cuda", {"probe": "copy", "target": "to_host", "cause": "zeroed or dropped"}, None),
    ],
)
def test_a_gpu_finding_gets_its_own_issue(backend, change, number):
    issue = known_issue(FINDING.model_copy(update=change), Environment(torch="", device="cuda:0", backend=backend))
    assert (issue and issue.link.rpartition("/")[2]) == number
