"""Calls whose code gradlint does not know: closed kernels, Functions with objects and state, and compiled graphs."""

import io
import itertools
import queue
import types

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradlint.torch_private import reset_compiler
from tests.oracle.planting import closed, custom, spoiled


def of(op, report):
    (only,) = [result for result in report.results if result.op == op]
    return only


def once(fn, *rest, shape=(16, 32), dtype=torch.float32):
    def program():
        output = fn(torch.randn(shape, dtype=dtype, requires_grad=True), *rest)
        output.backward(torch.randn_like(output))

    return program


def with_object(forward, factor=1.0):
    """A Function that doubles its input, after it has called `forward` with its other argument."""

    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, given):
            forward(x, given)
            return 2 * x

        @staticmethod
        def backward(ctx, g):
            return 2 * factor * g, None

    return Doubled.apply


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (1.05, "fail")])
def test_a_closed_kernel_is_held_against_its_own_forward(audit, factor, status, dtype):
    found = of("Custom", audit(once(closed(torch.tanh, lambda g: g * factor), dtype=dtype)))
    assert (found.status, found.route) == (status, "own forward")


def test_a_formula_shows_a_wrong_forward_and_the_kernel_keeps_its_dtype(audit):
    def forward(x):
        seen.write(f"{x.dtype} " if x.data_ptr() else "")
        return 1.1 * x

    seen, kernel = io.StringIO(), custom(forward, lambda g, x: 1.1 * g)
    program = once(kernel, dtype=torch.bfloat16)
    assert of("Custom", audit(program)).status == "pass"
    for key in ("Custom", kernel.__self__):
        found = of("Custom", audit(program, references={key: torch.clone}))
        assert (found.status, found.route) == ("fail", "reference")
    assert set(seen.getvalue().split()) == {"torch.bfloat16"}


@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (1.05, "fail")])
@pytest.mark.parametrize("references", [{}, {"Custom": torch.tanh}])
def test_a_function_too_big_to_copy_is_judged_on_live_tensors(audit, factor, status, references):
    kernel = custom(torch.tanh, lambda g, x: factor * g * (1 - x.tanh() ** 2))
    found = of("Custom", audit(once(kernel, shape=(300, 256)), memory=1, references=references))
    assert (found.status, found.route) == (status, "reference" if references and factor == 1 else "own forward")


@pytest.mark.parametrize("given", [torch.sin, lambda: None, types.SimpleNamespace(power=2), nn.Linear(2, 2), object()])
def test_a_function_that_takes_an_object_is_judged(audit, given):
    statuses = [of("Doubled", audit(once(with_object(lambda *_: None, f), given))).status for f in (1, 1.05)]
    assert statuses == ["pass", "fail"]


@pytest.mark.parametrize(("given", "why"), [(queue.Queue(), "can reach a queue"), (itertools.count(), "iterator")])
def test_an_object_that_cannot_be_put_back_is_not_given_again(audit, given, why):
    found = of("Doubled", audit(once(with_object(lambda *_: None), given)))
    assert found.status == "skip" and why in found.message


CALLS = 0


class Counter:
    __slots__ = ("count",)
    total = 0


@pytest.mark.parametrize("is_closed", [False, True])
def test_all_that_a_rerun_changes_is_put_back(audit, is_closed):
    def train():
        global CALLS
        CALLS, Counter.total, calls = 0, 0, 0
        module, counter, history, array = nn.BatchNorm1d(8), Counter(), [], numpy.zeros(2)
        module.register_buffer("peak", torch.ones(()))
        large, generator, counter.count = torch.zeros(1 << 18, dtype=torch.int64), torch.Generator().manual_seed(0), 0

        def forward(x, given):
            global CALLS
            nonlocal calls
            CALLS, calls, Counter.total, given.count = CALLS + 1, calls + 1, Counter.total + 1, given.count + 1
            module.num_batches_tracked += 1
            module.peak.data = 0.9 * module.peak + 0.1 * x.abs().max()
            large.add_(1)
            array[0] += 1
            history.append(float(torch.rand((), generator=generator)) if not is_closed else bool(x.data_ptr()))

        torch.manual_seed(0)
        layer, function = nn.Linear(8, 8), with_object(forward)
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        for _ in range(3):
            (function(layer(torch.randn(4, 8)), counter) / module.peak.clone()).square().mean().backward()
            optimizer.step()
        tensors = [layer.weight, module.peak, module.num_batches_tracked, large.sum(), generator.get_state()]
        ends.append([CALLS, calls, Counter.total, counter.count, history, array[0], *(t.tolist() for t in tensors)])

    ends = []
    train()
    assert of("Doubled", audit(train)).status == "pass"
    assert ends[0] == ends[1]


def test_state_that_has_moved_on_since_the_call_is_no_finding(audit):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, config):
            ctx.factor = config.factor
            return config.factor * x

        @staticmethod
        def backward(ctx, g):
            return ctx.factor * g, None

    def program():
        config = types.SimpleNamespace(factor=2.0)
        once(Scaled.apply, config)()
        config.factor = 3.0

    found = of("Scaled", audit(program))
    assert found.status == "skip" and "changed after the call" in found.message


def test_a_function_that_trains_a_module_by_itself_is_listed_and_adds_no_gradient(audit):
    class Recomputed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, block, x):
            ctx.block, ctx.x = block, x.detach().requires_grad_()
            return block(x)

        @staticmethod
        def backward(ctx, g):
            with torch.enable_grad():
                ctx.block(ctx.x).backward(g)
            return None, ctx.x.grad

    layer = nn.Linear(32, 4)
    report = audit(lambda: Recomputed.apply(layer, torch.ones(3, 32, requires_grad=True)).sum().backward())
    assert "reaches trainable tensors" in of("Recomputed", report).message and not report.ok
    assert torch.equal(layer.bias.grad, torch.full((4,), 3.0))


def test_a_function_that_is_a_checkpoint_in_name_only_is_listed(audit):
    class Checkpoint(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, fn: fn(x))
        backward = staticmethod(lambda ctx, g: (100 * g, None))

    report = audit(once(Checkpoint.apply, torch.sin))
    assert "recomputes nothing" in of("Checkpoint", report).message and not report.ok


def with_own_masks(factor):
    """A backend that draws its dropout masks as eager code does not, and scales its gradients."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def dropout(x, probability, train):
        mask = torch.rand_like(x) > probability
        return x * mask / (1 - probability), mask

    def backward(graph, inputs):
        return make_boxed_func(lambda *args: [g if g is None else g * factor for g in graph(*args)])

    return aot_autograd(
        fw_compiler=lambda graph, inputs: make_boxed_func(graph),
        bw_compiler=backward,
        decompositions={torch.ops.aten.native_dropout.default: dropout},
    )


def compiled_training(forward, factor=1.0, width=16):
    def train():
        reset_compiler()
        torch.manual_seed(0)
        first, last = nn.Linear(width, width), nn.Linear(width, 4)
        model = torch.compile(lambda x: last(forward(first(x))).square().mean(), backend=with_own_masks(factor))
        optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(32, width)).backward()
            optimizer.step()
        train.weights.append(first.weight)

    train.weights = []
    return train


@pytest.mark.parametrize("settings", [{}, {"memory": 1}])
def test_a_compiled_graph_with_dropout_is_judged_and_keeps_its_bits(audit, settings):
    def block(x):
        return F.dropout(F.dropout(x, 0.1).tanh(), 0.3)

    width = 300 if settings else 16
    train = compiled_training(block, width=width)
    train()
    report = audit(train, **settings)
    found = of("compiled graph", report)
    assert (report.ok, found.route, len(found.gradients)) == (True, "eager", 4) and torch.equal(*train.weights)
    assert of("compiled graph", audit(compiled_training(block, 1.02, width), **settings)).status == "fail"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("settings", [{}, {"memory": 1}])
@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (1.1, "fail")])
def test_a_function_inside_a_compiled_graph_with_dropout_is_judged(audit, factor, status, settings):
    sine = custom(torch.sin, lambda g, x: factor * g * x.cos())
    train = compiled_training(lambda x: F.dropout(sine(x), 0.1), width=300 if settings else 16)
    assert of("compiled graph", audit(train, **settings)).status == status


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_with_dropout_in_a_compiled_graph_is_no_finding(audit):
    def block(x):
        return checkpoint(lambda y: F.dropout(y.sin(), 0.5), x, use_reentrant=False)

    assert of("compiled graph", audit(compiled_training(block))).status == "pass"


@pytest.mark.filterwarnings("ignore")
def test_a_detach_in_a_compiled_graph_is_no_finding_against_its_own_forward(audit):
    sine = custom(torch.sin, lambda g, x: g * x.cos())
    found = of("compiled graph", audit(compiled_training(lambda x: sine(x) * x.detach(), width=300), memory=1))
    assert found.status == "skip" and "detach" in found.message


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (1.02, "fail")])
def test_flex_attention_is_held_against_its_own_forward(audit, monkeypatch, factor, status):
    flex = pytest.importorskip("torch.nn.attention.flex_attention")
    # Its backward runs on a CPU too, once torch lets it.
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None, raising=False)

    def backend(graph, inputs):
        scaled = spoiled(lambda g: g * factor)
        return lambda *tensors: graph(*(scaled(t) if getattr(t, "requires_grad", False) else t for t in tensors))

    def attention(x):
        return flex.flex_attention(x, x.flip(-1), x.sin(), lambda score, batch, head, i, j: score - 0.1 * (i - j))

    reset_compiler()
    found = of("compiled graph", audit(once(torch.compile(attention, backend=backend), shape=(1, 2, 16, 16))))
    assert (found.status, found.route) == (status, "own forward")


def test_a_function_that_takes_a_process_group_is_listed_and_runs_once(audit, tmp_path):
    runs = io.StringIO()
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        report = audit(once(with_object(lambda x, group: runs.write("x")), dist.group.WORLD))
    finally:
        dist.destroy_process_group()
    assert runs.getvalue() == "x" and "other ranks" in of("Doubled", report).message and not report.ok


@pytest.mark.parametrize(
    ("forward", "status"), [(torch.clone, "warn"), (lambda x: x.view_as(x), "warn"), (lambda x: x.clamp(-9, 9), "fail")]
)
def test_a_gradient_reversal_only_warns_unless_its_forward_computes_something(audit, forward, status):
    found = of("Custom", audit(once(custom(forward, lambda g, x: -0.3 * g))))
    assert (found.status, "gradient reversal" in found.message) == (status, status == "warn")
