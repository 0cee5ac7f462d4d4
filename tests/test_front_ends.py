"""The same function gets the same verdict as a probe, through `check` and under `watch`."""

import platform
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gradlint
from gradlint.call.workload import Input, Workload
from gradlint.probes import Probe, registry
from gradlint.scan.cases import configured, make_case
from gradlint.scan.run_case import examine
from gradlint.scan.workload_call import Values
from tests.oracle.planting import custom, leaf, result

CPU = torch.device("cpu")
# Each is a forward and its backward, which takes the grad_output and the input.
FORMULAS = {
    "sin": (torch.sin, lambda g, x: g * x.cos()),
    "relu": (torch.relu, lambda g, x: g * (x > 0)),
    "row sums": (lambda x: x.square().sum(1), lambda g, x: 2 * x * g[:, None]),
    "cumsum": (lambda x: x.cumsum(1), lambda g, x: g.flip(1).cumsum(1).flip(1)),
}
FAULTS = {
    "none": lambda g: g,
    "scaled": lambda g: g * 1.25,
    "zeroed row": lambda g: g.index_fill(0, torch.tensor(0), 0),
    "NaN": lambda g: g.index_fill(0, torch.tensor(0), torch.nan),
}
STOCK = [F.gelu, F.silu, torch.abs, F.normalize, torch.linalg.vector_norm, F.pdist, F.dropout, F.gumbel_softmax]
# A scan shares a reference between consecutive cases with one seed, and these have other workloads.
SEEDS = count(1000)


@st.composite
def functions(draw):
    """Draws a function that is a single call, the name under which the audit reports it, and whether it is sound."""
    if draw(st.booleans()):
        stock = draw(st.sampled_from(STOCK))
        return stock, stock.__name__, True
    forward, backward = FORMULAS[draw(st.sampled_from(list(FORMULAS)))]
    fault, in_float64 = draw(st.sampled_from(list(FAULTS))), draw(st.booleans())

    def faulty(g, x):
        return FAULTS[fault](backward(g, x)) if in_float64 or x.dtype != torch.float64 else backward(g, x)

    return custom(forward, faulty), "Custom", fault == "none"


@settings(max_examples=120, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), database=None)
@given(
    function=functions(),
    dtype=st.sampled_from(["float32", "float16", "bfloat16"]),
    shape=st.tuples(st.integers(2, 20), st.integers(16, 40)),
    layout=st.sampled_from(["dense", "transposed", "sliced"]),
)
def test_three_front_ends_give_one_verdict(function, dtype, shape, layout, monkeypatch, one_thread):
    fn, op, is_sound = function
    dtype = "float32" if fn is F.pdist else dtype
    workload, seed = Workload(lambda x: fn(x), {"x": Input(shape, layout=layout)}), next(SEEDS)

    class Drawn(Probe):
        name = "drawn"

        def workload(self):
            return workload

    monkeypatch.setitem(registry.installed().probes, "drawn", Drawn)
    probed = examine(make_case(configured(Drawn, {"dtype": dtype}), seed=seed), CPU)

    call = Values(getattr(torch, dtype), seed, CPU).call(workload)
    x, grad_output = call.inputs["x"], call.run().grad_outputs["output"]
    call.generators.restore()
    checked = result(fn, x, grad_output=grad_output)
    with gradlint.watch(save=False) as watcher:
        fn(x).backward(grad_output)
    [audited] = [each for each in watcher.report.results if each.op == op]

    assert probed.status == checked.status == audited.status == ("pass" if is_sound else "fail")
    errors = [each.gradients[0].error for each in (probed, checked, audited)]
    assert errors == [None] * 3 or errors == pytest.approx([errors[0]] * 3, rel=1e-6)
    assert probed.cause == checked.cause


def test_a_surrogate_gradient_is_a_warning_in_the_audit_that_says_how_to_declare_it():
    rounded = custom(torch.round, lambda g, x: g)
    with gradlint.watch(save=False) as watcher:
        rounded(leaf(4, 8)).sum().backward()
    [finding] = watcher.report.findings
    assert watcher.report.ok and (finding.status, finding.cause) == ("warn", "straight-through")
    assert finding.message.endswith("--ignore Custom")


def test_a_detach_in_a_compiled_graph_is_no_finding_in_the_audit():
    with gradlint.watch(save=False) as watcher:
        torch.compile(lambda x: x * x.detach(), backend="aot_eager")(leaf(30)).sum().backward()
    assert [each.status for each in watcher.report.results if each.op == "compiled graph"] == ["pass"]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's malloc")
def test_the_audit_finds_unwritten_memory_that_happens_to_hold_zeros():
    def backward(g, x):
        gradient = torch.zeros_like(x) if x.dtype == torch.float32 else torch.empty_like(x)
        gradient[:-1] = g
        return gradient

    with gradlint.watch(save=False) as watcher:
        custom(lambda x: x[:-1].clone(), backward)(leaf(4, 8)).sum().backward()
    assert [(finding.op, finding.cause) for finding in watcher.report.findings] == [("Custom", "garbage values")]
