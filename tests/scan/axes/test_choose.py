"""Faults of each kind, planted in an ordinary probe that knows nothing of them, are found by the axes alone."""

from functools import cache

import pytest
import torch

from gradlint.probes import Input, Probe, Workload, registry, size
from gradlint.scan.axes import ALL, EAGER, HIGHER_ORDER
from gradlint.scan.cases import reference_key
from gradlint.scan.plan import plan
from gradlint.scan.run_case import examine

STATE = {"fault": None, "largest": 0, "calls": 0}


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        dx, dw = g * w, (g.float() * x).sum(0).to(w.dtype)
        if STATE["fault"] and STATE["fault"](ctx=ctx, g=g, x=x, w=w):
            dx, dw = dx * 1.5, dw * 1.5
        return dx, dw


class Scaled(Probe):
    name = "scaled"

    rows: int = size(6, "Rows.")
    columns: int = size(10, "Columns.")

    def workload(self):
        inputs = {"x": Input((self.rows, self.columns)), "w": Input((self.columns,), weight=True)}
        return Workload(lambda x, w: Scale.apply(x, w), inputs, reference=lambda x, w: x * w)


def after_a_larger_call(x, **_):
    earlier, STATE["largest"] = STATE["largest"], x.numel()
    return earlier == 13 * 10 and x.numel() == 6 * 10


def third_call_in_a_row(x, **_):
    STATE["calls"] = STATE["calls"] + 1 if torch.equal(x, STATE.get("x", x[:0]).to(x.dtype)) else 0
    STATE["x"] = x
    return STATE["calls"] % 3 == 2


FAULTS = {
    "transposed input": (lambda x, **_: x.stride(1) > 2, "x.layout=transposed"),
    "stride-0 grad_output": (lambda g, **_: g.stride() == (0, 0), "grad_output.layout=constant"),
    "misaligned weight": (lambda w, **_: w.storage_offset() == 1, "w.layout=offset"),
    "one row": (lambda x, **_: len(x) == 1, "rows=1"),
    "tile remainder": (lambda x, **_: x.shape[1] % 64 == 1 and 64 < x.shape[1] < 99, "columns=65"),
    "past 2^16": (lambda x, **_: len(x) > 2**16, "rows=65601"),
    "long one-signed sum": (lambda g, **_: len(g) > 2048 and g.dtype == torch.bfloat16 and g.min() > 0, "rows=4611"),
    "subnormal": (lambda g, **_: g.dtype == torch.float16 and g.abs().max() < 2**-13, "values=tiny"),
    "frozen input": (lambda ctx, **_: not ctx.needs_input_grad[0], "requires_grad=only-w"),
    "mixed dtypes": (lambda x, w, **_: x.dtype != w.dtype, "autocast=on"),
    "history": (after_a_larger_call, "history=dirty"),
    "race": (third_call_in_a_row, "repeat=4"),
    "two layouts": (lambda g, x, **_: g.stride(1) == 2 and x.storage_offset() == 1, "x.layout=offset"),
    "layout and size": (
        lambda g, **_: g.stride(1) == 2 and g.shape[1] in (9, 17, 33, 65, 129),
        "grad_output.layout=sliced",
    ),
}


@cache
def cases():
    return sorted(plan(Scaled, {}, axes=EAGER), key=reference_key)


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setitem(registry.installed().probes, "scaled", Scaled)


def test_the_sound_probe_passes_every_case():
    assert {examine(case, torch.device("cpu")).status for case in cases()} == {"pass"}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found_under_its_condition(name, monkeypatch):
    fault, condition = FAULTS[name]
    monkeypatch.setitem(STATE, "fault", fault)
    assert any(examine(c, torch.device("cpu")).status == "fail" for c in cases() if condition in c.conditions)


class DenseRows(torch.autograd.Function):
    """It copies an input whose inner stride is not 1, and then takes the width for the row stride."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        if x.stride(1) != 1 or x.stride(0) < x.shape[1] or x.shape[1] == 1:
            x = x.contiguous()
        rows = x.as_strided(x.shape, (x.shape[1], 1))
        return g * w, (g.float() * rows).sum(0).to(w.dtype)


def test_only_padded_rows_catch_a_kernel_that_takes_the_width_for_the_row_stride(monkeypatch):
    monkeypatch.setattr(Scale, "apply", DenseRows.apply)
    results = [examine(case, torch.device("cpu")) for case in cases()]
    assert {result.axes.get("x.layout") for result in results if result.status != "pass"} == {"padded"}
    alone = [result for result in results if result.conditions == ("x.layout=padded",)]
    assert {result.status for result in alone} == {"fail"}


def test_ids_are_unique_and_do_not_depend_on_the_seed():
    ids = [case.id for case in plan(Scaled, {}, axes=EAGER, seeds=[7])]
    assert len(ids) == len(set(ids)) and set(ids) == {case.id for case in cases()}


def test_a_param_that_the_user_set_stays_put():
    assert {case.params["rows"] for case in plan(Scaled, {"rows": [5]}, axes=EAGER)} == {5}


def test_the_deep_axes_add_compiled_and_largest_cases_for_one_seed():
    extra = [case for case in plan(Scaled, {}, axes=ALL, seeds=[0, 1]) if case.id not in {c.id for c in cases()}]
    assert {case.seed for case in extra if not case.axes.keys() & HIGHER_ORDER} == {0}
    assert any(case.axes.get("then") == "sum" for case in extra)
    assert max(case.params["rows"] for case in extra) > 2**17


@pytest.mark.parametrize("axis", HIGHER_ORDER)
def test_a_higher_order_axis_adds_a_few_cases_and_none_to_the_eager_ones(axis):
    extra = [case for case in plan(Scaled, {}, axes=[axis]) if case.axes]
    assert 3 <= len(extra) <= 10 and all(case.axes[axis] == "on" for case in extra)
    assert any(case.axes.get("values") == "zeros" for case in extra)
    assert not any(axis in case.axes for case in cases())
