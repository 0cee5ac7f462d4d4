"""A scan says whether anything is new, and a known fault that has spread or grown is new."""

import re
from pathlib import Path

import pytest

from gradlint.cli.exits import FailOn, outcome
from gradlint.probes.registry import installed
from gradlint.report import cures
from gradlint.report.baseline.compare import compare
from gradlint.report.formats import html, layout, markdown, table
from gradlint.report.stock.extents import measured_backends, stock_cures
from gradlint.report.stock.kinds import kinds
from gradlint.report.stock.labels import labelled

MEASURED = measured_backends()["cpu"]


@pytest.fixture
def stall(result):
    """Makes a finding of the half-precision sum over a repeated index."""

    def stall(indices=24000, dtype="float16", error=0.012, status="fail", **fields):
        params = {"params": {"indices": indices, "rows": 6}, "tensor": {"name": "input", "error": error}}
        return result("index", status, dtype, (f"indices={indices}",), **params | fields)

    return stall


def prose(report):
    return " ".join(layout.text(table.lines(report)).split())


def status(report, baseline=None):
    return outcome(report, FailOn.new, baseline and compare(baseline, report)).status


def test_a_known_finding_keeps_its_verdict_and_passes_only_the_gate_for_new_ones(report, stall):
    known = report(stall())
    assert [(found.stock, found.status) for found in labelled(known).results] == [("repeated-index", "fail")]
    assert prose(known).startswith("Nothing new: stock torch is known to have every finding here.")
    assert (status(known), outcome(known, FailOn.fail).status, known.ok) == (0, 1, False)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"indices": 14}, "but not at so small a size"),
        ({"error": 0.9}, "but not with so large an error"),
        ({"tensor": {"nan": 3}}, "but not with so large an error"),
        ({"dtype": "float32"}, "not known to have this"),
        ({"cause": "scaled"}, "not known to have this"),
        ({"status": "warn", "indices": 14, "error": 0.002}, "but not at so small a size"),
    ],
)
def test_a_known_fault_that_has_spread_or_grown_is_new(report, stall, change, said):
    changed = report(stall(indices=65601), stall(**change))
    assert prose(changed).startswith("NEW: index (") and said in prose(changed)
    assert status(changed) == 1


def test_a_known_error_in_one_tensor_hides_no_new_one_in_another(report, result):
    known = result("layer_norm", "fail", "bfloat16", params={"rows": 4096}, tensor={"name": "bias", "error": 0.5})
    wrong_input = known.gradients[0].model_copy(update={"name": "input", "error": 0.3})
    both = known.model_copy(update={"gradients": (*known.gradients, wrong_input)})
    assert (status(report(known)), status(report(both))) == (0, 1)
    assert "not with so large an error in input" in prose(report(both))


def test_a_fault_that_a_release_mended_is_new_from_then_on(report, result):
    finding = result("sgd", "fail", "bfloat16", target="fused", cause="wrong step")
    assert [status(report(finding, torch=v)) for v in ("2.4.1+cpu", "2.13.0", "2.14.1", "3.0.0a0")] == [0, 0, 1, 1]
    assert "Older releases of torch had this fault" in prose(report(finding))
    assert set(stock_cures("2.14.1")) < set(stock_cures("2.4.1"))


def test_on_an_accelerator_a_finding_is_known_only_if_the_cpu_has_it_too(report, stall):
    too, only, unsure = (report(stall(on_cpu=there), device="cuda:0") for there in (True, False, None))
    assert [status(each) for each in (too, only, unsure)] == [0, 1, 1]
    assert "the CPU too" in prose(too) and "this device only" in prose(only)
    assert "no list of what is usual on cuda" in prose(unsure) and "It shows on" not in prose(unsure)


def test_a_saved_label_is_not_trusted_and_a_simulated_fault_is_never_known(report, result, stall):
    assert status(report(result("gelu", "fail", stock="repeated-index"))) == 1
    assert status(report(result("gelu", "fail", stock="no such kind"))) == 1
    assert status(report(stall(fault="stall"))) == 1


def test_with_a_baseline_only_what_is_new_to_both_trips_the_gate(report, result, stall):
    gelu, silu, sound = result("gelu", "fail"), result("silu", "fail"), result("linear")
    assert status(report(sound, gelu, stall()), report(sound, gelu)) == 0
    assert status(report(sound, gelu, silu), report(sound, gelu)) == 1


def test_the_gate_does_not_pass_what_went_unjudged(report, result, stall):
    assert status(report(stall(), partial=True)) == 130
    assert status(report(stall(), result("ddp", "skip", cause="crashed"))) == 3
    assert status(report(result(status="skip"))) == 2


def test_every_format_opens_with_the_answer_and_a_known_finding_is_not_red(report, result, stall):
    known, mixed = report(stall()), report(stall(), result("gelu", "fail", cause="scaled"))
    assert markdown.render(known).startswith("## gradlint: Nothing new")
    assert markdown.render(mixed).startswith("## gradlint: NEW: gelu (scaled).")
    assert re.search("<h1>Nothing new", html.render(known)) and 'class="fail"' not in html.render(known)
    assert re.search('<h1 class="new">NEW: gelu', html.render(mixed)) and 'class="fail"' in html.render(mixed)
    for shown in prose(mixed), markdown.render(mixed), html.render(mixed):
        assert shown.index("gelu/torch in float32") < shown.index("index/torch in float16")


def test_a_row_gives_the_least_size_of_its_whole_group(report, result, stall):
    passes = [result(f"probe_{n}") for n in range(40)]
    shown = prose(report(stall(65601, error=0.03), stall(6000, error=0.004, status="warn"), *passes))
    assert "indexing float16, an index repeated 1,000 times or more 1.000 3% 0/0" in shown


def test_each_kind_is_measured_documented_and_about_params_that_exist():
    page = (Path(__file__).parents[2] / "docs" / "stock-findings.md").read_text(encoding="utf-8")
    assert MEASURED.extents.keys() == kinds().keys()
    for kind in (kind for kind in kinds().values() if not kind.is_of_opinfo):
        assert any(f"`{probe}`" in page for probe in kind.probes), kind.name
        params = {name for probe in kind.probes for name in installed().find(probe).model_fields}
        named = {*kind.size, *kind.when, *(name for conditions in kind.either for name in conditions)}
        axes = {"cause", "status", "values", "requires_grad", "compile", "second_order"}
        assert {name for name in named - params - axes if not name.endswith(".layout")} == set()
    assert all(cures.parse(name) for name in stock_cures("2.4.1") if "/" in name)
