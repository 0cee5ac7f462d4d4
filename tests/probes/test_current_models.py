"""The probes of grouped_mm, scaled_mm, flex_attention and Muon find the faults that are particular to those ops."""

import runpy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from gradlint.probes import scaled_mm
from gradlint.probes.registry import installed
from gradlint.repro.script import code
from gradlint.results import Environment
from gradlint.scan import run_case
from gradlint.scan.axes import ALL, EAGER
from gradlint.scan.cases import configured, make_case, probe_of
from gradlint.scan.plan import plan
from tests.oracle.planting import spoiled

pytestmark = pytest.mark.usefixtures("one_thread")
CPU = torch.device("cpu")
FLEX = installed().find("flex_attention")


def examined(name, axes=None, **settings):
    result = run_case.examine(make_case(configured(installed().find(name), settings), axes), CPU)
    if result.status == "skip" and "this torch has no" in result.message:
        pytest.skip(result.message)
    return result


def failed(result):
    return [tensor.name for tensor in result.tensors if tensor.status == "fail"]


def test_an_expert_with_no_tokens_must_get_a_gradient_of_zeros(monkeypatch):
    assert examined("grouped_mm").status == "pass"
    real = F.grouped_mm

    def leaves_empty_groups_unwritten(input, mat2, offs):
        is_empty = offs.diff(prepend=offs.new_zeros(1)) == 0
        stale = spoiled(lambda gradient: gradient.masked_fill(is_empty[:, None, None], 1.0))
        return real(input, stale(mat2), offs=offs)

    monkeypatch.setattr(F, "grouped_mm", leaves_empty_groups_unwritten)
    assert failed(examined("grouped_mm")) == failed(examined("grouped_mm", groups="empty-ends")) == ["mat2"]
    assert examined("grouped_mm", groups="uneven").status == "pass"


def test_groups_cover_the_tokens_and_are_aligned_wherever_the_tokens_are():
    for case in plan(installed().find("grouped_mm"), {}, axes=EAGER):
        if ends := probe_of(case).workload().options["ends"]:
            lengths, tokens = [end - start for start, end in pairwise((0, *ends))], case.params["tokens"]
            assert min(lengths) >= 0 and (len(lengths), sum(lengths)) == (case.params["experts"], tokens)
            assert tokens % 8 or not any(length % 8 for length in lengths)


@pytest.mark.parametrize(
    ("name", "axes", "settings", "reason"),
    [
        ("grouped_mm", {"input.layout": "sliced"}, {}, "aligned to 16 bytes"),
        ("rotary", {"input.layout": "offset"}, {"form": "complex"}, "view_as_complex"),
    ],
)
def test_a_layout_that_the_op_refuses_is_a_skip(name, axes, settings, reason):
    result = examined(name, axes, **settings)
    assert result.status == "skip" and reason in result.message
    assert examined(name, {"input.layout": "padded"}, **settings).status == "pass"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_dtype_in_which_grouped_mm_cannot_be_compiled_is_no_error(dtype):
    result = examined("grouped_mm", {"compile": "on"}, dtype=dtype)
    assert result.status == "pass" or (result.status == "skip" and "the compiler takes no" in result.message)


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize(("kind", "most", "exponent"), [("e4m3fn", 15, -3), ("e4m3fn", 15, -1), ("e5m2", 7, -3)])
@pytest.mark.parametrize("variant", ["", "fnuz"])
def test_quantising_the_drawn_values_loses_nothing(kind, most, exponent, by_row, variant):
    values = scaled_mm.eighths((9, 400), torch.Generator().manual_seed(0), most)
    short, scale = scaled_mm.quantized(values, kind.removesuffix("fn") + variant if variant else kind, exponent, by_row)
    assert torch.equal(short.float() * scale, values)


def test_a_product_that_reads_only_the_first_rows_scale_fails(monkeypatch):
    assert examined("scaled_mm", scaling="row").status == "pass"
    real = torch.ops.aten._scaled_mm

    def first_scale(a, b, scale_a, **options):
        return real(a, b, scale_a=scale_a.flatten()[0].expand_as(scale_a).contiguous(), **options)

    monkeypatch.setattr(torch.ops.aten, "_scaled_mm", first_scale)
    assert sorted(failed(examined("scaled_mm", scaling="row"))) == ["input", "output", "weight"]
    assert examined("scaled_mm").status == "pass"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_muon_with_one_iteration_too_few_fails(dtype, monkeypatch):
    assert examined("muon", dtype=dtype).status == "pass"
    real = torch.optim.Muon
    monkeypatch.setattr(torch.optim, "Muon", lambda params, **options: real(params, **options | {"ns_steps": 4}))
    assert failed(examined("muon", dtype=dtype)) == ["update"]


@pytest.fixture
def flex():
    return pytest.importorskip("torch.nn.attention.flex_attention")


def test_only_the_compile_axis_adds_cases_to_flex_attention():
    plain = plan(FLEX, {})
    assert plan(FLEX, {}, axes=EAGER) == plain
    added = [case for case in plan(FLEX, {}, axes=ALL) if case not in plain]
    assert all("compile" in case.axes for case in added) and {case.target for case in added} == set(FLEX.targets)


def test_uncompiled_flex_attention_passes_and_compiles_nothing(flex, monkeypatch):
    if not hasattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG"):
        pytest.skip("this torch always traces flex_attention")
    monkeypatch.delattr(torch, "compile")
    assert {run_case.examine(case, CPU).status for case in plan(FLEX, {"target": ["forward"]})} == {"pass"}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_that_drops_its_mask_fails_and_so_does_its_script(flex, monkeypatch, tmp_path):
    def status_of_script(result):
        script = tmp_path / "script.py"
        script.write_text(code(result, Environment(torch=torch.__version__, device="cpu")), encoding="utf-8")
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(script), run_name="__main__")
        return ended.value.code

    assert status_of_script(examined("flex_attention", target="forward")) == 0
    monkeypatch.setattr(flex, "create_block_mask", lambda *arguments, **options: None)
    result = examined("flex_attention", target="forward")
    assert (failed(result), status_of_script(result)) == (["output"], 1)


@pytest.mark.parametrize("variant", [{}, *FLEX.variants], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_backward_of_flex_attention_is_judged_where_a_device_has_one(variant, dtype, flex, monkeypatch):
    # The unfused backward is plain torch code, which only this check keeps off the CPU.
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)
    result = examined("flex_attention", dtype=dtype, **variant)
    assert (result.status, len(result.gradients)) == ("pass", 3), result.message
    real, overweight = flex.flex_attention, spoiled(lambda gradient: gradient * 1.05)
    monkeypatch.setattr(flex, "flex_attention", lambda q, k, *rest, **named: real(q, overweight(k), *rest, **named))
    assert failed(examined("flex_attention", dtype=dtype, **variant)) == ["key"]
