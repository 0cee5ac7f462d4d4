import io
import shlex

import pytest
from rich.console import Console

from gradlint.report import wording
from gradlint.report.formats import layout, table
from gradlint.results import Comparison, Onset

DTYPES = ("float32", "float16", "bfloat16")


def text(report, verbose=0):
    return layout.text(table.lines(report, verbose))


def prose(report):
    return " ".join(text(report).split())


def rows(report, verbose=0):
    return [line.split() for line in text(report, verbose).splitlines()]


def test_findings_come_first_and_the_totals_last(mixed):
    header = next(index for index, row in enumerate(rows(mixed)) if row[:1] == ["probe/target"])
    assert [row[0] for row in rows(mixed)[header + 1 : header + 6]] == ["fail", "error", "warn", "pass", "skip"]
    assert text(mixed).startswith("NEW: embedding (low-precision sum), conv (crashed).")
    assert "Examined torch 2.14.1 on cpu: 3 probes, 4 cases." in text(mixed)
    assert text(mixed).endswith("1 fail, 1 error, 1 warn, 1 skip, 1 pass.")
    assert "roi_align/torchvision (1 case): torchvision is not installed." in prose(mixed)


def test_a_row_shows_the_worst_case_beside_the_fixed_kernel(report, result):
    worst = result(status="fail", tensor={"ratio": 0.0625, "fixed_ratio": 1.0, "error": 0.9375, "nan": 2, "inf": 3})
    shown = report(result(), result(status="fail", conditions=("rows=2",)), worst, result(status="skip"))
    assert ["fail", "embedding/torch", "float32", "weight", "0.062", "1.000", "0.938", "2", "3"] in rows(shown)


def test_verbose_shows_every_case_in_sweep_order_and_twice_every_tensor(report, result):
    output = Comparison(name="output", ratio=1.0, error=0.0, excess=0.0)
    sweep = [result(conditions=(f"rois={n}",), tensor={"ratio": n}, outputs=(output,)) for n in (1, 8, 64)]
    found = [row[1:4] for row in rows(report(*sweep), 1) if row[:1] == ["pass"]]
    assert found == [["rois=1", "weight", "1.000"], ["rois=8", "weight", "8.000"], ["rois=64", "weight", "64.0"]]
    assert text(report(*sweep), 2).count("output") == 3


def test_the_sentence_names_the_simplest_failing_case(report, result):
    complicated = result(status="fail", conditions=("rows=9", "input.layout=strided"), excess=9000)
    simple = result(status="fail", conditions=("input.layout=strided",), message="it is off.")
    shown = prose(report(complicated, simple, result(status="warn"), result()))
    assert "in 3 of 4 cases. In the simplest: it is off. The error reaches 9 times the" in shown
    assert f"gradlint repro {simple.id}" in shown
    milder = result(status="fail", conditions=complicated.conditions, tensor={"error": 0.937})
    assert "The error reaches 93.7%." in prose(report(milder, result(status="fail", tensor={"error": 0.01})))


@pytest.mark.parametrize(
    ("control", "said", "unsaid"), [("pass", "in the library", "hardware"), ("fail", "hardware", "in the library")]
)
def test_the_control_says_where_the_fault_lies(report, result, control, said, unsaid):
    shown = prose(report(result(status="fail", control=control, cure="embedding")))
    assert said in shown and unsaid not in shown
    assert 'gradlint.patch("embedding")' in shown


def test_a_long_command_stays_on_one_line_and_survives_a_shell(report, result):
    finding = result(status="fail", conditions=(f"name={'x' * 90}", "note=a b;$c"))
    commands = [line for line in text(report(finding)).splitlines() if "gradlint repro" in line]
    assert [shlex.split(line) for line in commands] == [["gradlint", "repro", finding.id]]


def test_many_new_findings_are_given_in_full_and_then_in_rows_and_none_is_lost(report, result):
    def case(probe, dtype, size):
        status = "pass" if probe >= 45 or size < 40 or dtype == "float32" else "fail" if probe < 30 else "warn"
        status = "skip" if size == 0 else status
        return result(
            f"probe_{probe}", status, dtype, (f"rows={size}",), message=f"why {probe}.", params={"rows": size}
        )

    scan = report(*(case(probe, dtype, size) for probe in range(60) for dtype in DTYPES for size in range(45)))
    lines = text(scan).splitlines()
    assert max(map(len, lines)) <= 80
    assert [line.split()[1] for line in lines if line.startswith("fail")] == [f"probe_{n}/torch" for n in range(12)]
    in_rows = [line for line in lines if line.startswith("  probe_")]
    assert [line.split()[0] for line in in_rows] == [f"probe_{n}" for n in range(12, 45)]
    assert all("half precision, rows from 40 to 44" in line for line in in_rows)
    assert len(set(map(len, in_rows))) == 1
    assert text(scan, 1).count("why 59.") == 1


def test_a_large_audit_has_a_row_for_each_op(report, result):
    calls = [result("run", "fail", op=f"op_{n}", module=f"block.{n}", tensor={"nan": 1500}) for n in range(15)]
    assert ["op_3", "in", "block.3", "1.000", "40%", "1k/0"] in rows(report(*calls))
    assert "NEW" not in text(report(*calls)) and "gradlint report --select op_0" in text(report(*calls))


def test_a_probe_that_never_ran_is_named_however_rare_its_reason(report, result):
    passes = [result(f"probe_{n}") for n in range(40)]
    common = [result(f"probe_{n}", "skip", message=f"reason {n % 8}") for n in range(40)]
    kernels = [result("probe_0", "skip", message=f"\"op_{n}\" not implemented for 'Half'") for n in range(9)]
    shown = prose(report(*passes, *common, *kernels, result("roi_pool", "skip", message="install torchvision")))
    assert "50 cases cannot run or be judged here. Not judged at all: roi_pool (install torchvision)." in shown


def test_a_group_is_described_only_by_what_all_its_cases_have(report, result):
    def finding(batch, values, **fields):
        conditions = ("channels=2", f"batch={batch}", "input.layout=transposed", f"values={values}")
        axes = {"input.layout": "transposed", "values": values}
        return result(
            "conv", "fail", "float32", conditions, params={"channels": 2, "batch": batch}, axes=axes, **fields
        )

    first = finding(4611, "offset")
    onset = Onset(case=first.case, trigger="only with values=offset", complete=False)
    shown = prose(report(first.model_copy(update={"onset": onset}), finding(65601, "zeros")))
    assert "all with batch 4,611 or more and a transposed input. " in shown
    assert "That case shows it only with values=offset." in shown and "It shows only" not in shown
    assert "with batch 4,611 and a transposed input and an input with a large mean" in prose(report(first))


def test_long_names_do_not_widen_the_table(report, result):
    shown = text(report(result("p" * 45, tensor={"name": "layers.0.attention.query_key_value.weight"})))
    assert max(map(len, shown.splitlines())) <= 80
    assert "p" * 45 in shown and "query_key_value.weight" in shown


def test_partial_and_simulated_runs_say_so(report, result):
    assert "PARTIAL" in text(report(result(), partial=True))
    simulated = prose(report(result(status="fail", fault="stall", control="pass", cure="embedding")))
    assert "SIMULATED" in simulated
    assert not any(word in simulated for word in ("repro", "library", "patch"))


def test_check_shows_each_tensor_and_explains_the_cause(report, result):
    output = Comparison(name="output", ratio=1.0, error=0.0, excess=0.0)
    checked = report(result("check", "fail", target="my_op", outputs=(output,)))
    found = [row[:4] for row in rows(checked)[4:6]]
    assert found == [["fail", "check/my_op", "float32", "weight"], ["pass", "check/my_op", "float32", "output"]]
    assert "gradlint repro" not in text(checked) and "gradlint explain 'low-precision sum'" in text(checked)
    assert repr(checked) == "<Report: 1 fail. check/my_op in float32: low-precision sum.>"


def test_an_audit_names_the_op_its_modules_and_the_line(report, result):
    calls = [result("run", "fail", op="aten.embedding", module=name, source="train.py:7") for name in ("wte", "wpe")]
    assert "aten.embedding in float32" in prose(report(*calls))
    assert "In module wte, wpe at train.py:7" in prose(report(*calls))


def test_a_report_renders_itself_and_users_text_stays_text(hostile):
    console = Console(file=io.StringIO(), force_terminal=True, color_system="standard", width=300)
    console.print(hostile)
    assert "\x1b[1;31mfail" in console.file.getvalue()
    for shown in str(hostile), console.file.getvalue():
        assert "[bold]x[/]" in shown and "\x1b[2J" not in shown and "\x00" not in shown
    assert "<img" not in hostile._repr_html_() and "&lt;img" in hostile._repr_html_()


def test_an_empty_report_renders(report):
    assert text(report()).endswith("No results. Nothing was judged.")


@pytest.mark.parametrize(
    ("value", "shown"), [(None, "-"), (0, "0.000"), (1.0004, "1.000"), (98.94, "98.9"), (1.1e27, "1.1e27")]
)
def test_ratios(value, shown):
    assert wording.ratio(value) == shown


def test_a_pass_says_how_much_it_saw(report, result):
    output = Comparison(name="output", ratio=None, error=None, excess=0.0, examined=0.999)
    figures = {"tensor": {"resolution": 3.1e-5, "examined": 1.0}}
    said = "held to a relative error of 3.1e-5 at worst (in weight), and compared in"
    assert f"{said} every element." in prose(report(result("check", **figures)))
    assert f"{said} at least 99% of its elements." in prose(report(result("check", outputs=(output,), **figures)))
    scan = report(result(outputs=(output,), **figures))
    assert "held" not in text(scan) and said in " ".join(text(scan, 1).split())
    assert [row[-2:] for row in rows(scan, 2) if row[:1] == ["pass"]] == [["3.1e-5", "100%"], ["-", "99%"]]
    assert not any("held" in text(report(result("check")), verbose) for verbose in (0, 1, 2))
