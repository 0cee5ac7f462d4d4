"""Custom Functions, compiled code, and what stays out of sight."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradlint.torch_private import reset_compiler


def cube(factor):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *rest):
            ctx.save_for_backward(x)
            ctx.others = len(rest)
            return x**3

        @staticmethod
        def backward(ctx, gradient):
            return factor * ctx.saved_tensors[0] ** 2 * gradient, *[None] * ctx.others

    return Cube.apply


def on_a_vector(fn, *rest):
    return lambda: fn(torch.randn(64, requires_grad=True), *rest).sum().backward()


def test_a_custom_function_is_held_to_its_forward(audit):
    assert not audit(on_a_vector(cube(3))).findings
    [finding] = audit(on_a_vector(cube(3.15))).findings
    assert (finding.op, finding.cause, finding.gradients[0].name) == ("Cube", "disagrees with its forward", "x")
    assert not audit(on_a_vector(cube(3.15)), ignore=["Cube"]).findings


def test_a_function_with_setup_context_and_several_outputs(audit):
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return "label", x, 2 * x

        @staticmethod
        def setup_context(ctx, inputs, outputs):
            pass

        @staticmethod
        def backward(ctx, _, first, second):
            return first + factor * second

    for factor in (2, 2.2):
        report = audit(on_a_vector(lambda x: torch.mul(*Pair.apply(x)[1:])))
        assert [(r.status, len(r.gradients)) for r in report.results if r.op == "Pair"] == [
            ("pass" if factor == 2 else "fail", 1)
        ]


def test_a_custom_op_is_held_to_its_forward(audit):
    op = torch.library.custom_op("audit_test::square", lambda x: x * x, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_autograd(
        lambda ctx, gradient: 2.1 * ctx.saved_tensors[0] * gradient,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    assert [finding.op for finding in audit(on_a_vector(op)).findings] == ["square"]


def test_a_collective_is_never_made_twice(audit, tmp_path):
    done = []

    class Summed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            dist.all_reduce(total := x.clone())
            done.append(x.dtype)
            return total

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        report = audit(on_a_vector(Summed.apply))
    finally:
        dist.destroy_process_group()
    assert done == [torch.float32]
    assert next(r.message for r in report.results if r.op == "Summed").startswith("it communicates")


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_function_is_judged(audit):
    scripted = torch.jit.CompilationUnit("def f(x, power: int = 2):\n    return torch.tanh(x) ** power\n").f
    report = audit(on_a_vector(scripted))
    assert report.ok and [(r.status, r.route) for r in report.results if r.op == "f"] == [("pass", "float64")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
def test_a_torchscript_module_is_judged_and_left_as_it_was(audit):
    def train():
        torch.manual_seed(0)
        model = torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh()))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(16, 8)).square().mean().backward()
            optimizer.step()
        ends.append([tensor.tolist() for tensor in model.state_dict().values()])

    ends = []
    train()  # TorchScript optimizes a class's code after its first runs, which changes the bits.
    train()
    report = audit(train)
    assert report.ok and ends[1] == ends[2]
    assert [len(r.gradients) for r in report.results if r.op == "Sequential"] == [4]


@pytest.mark.parametrize("factor", [1.0, 1.05])
def test_compiled_code_stays_compiled_and_is_judged_whole(audit, factor):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    compiles, runs = [], []

    def forward(graph, inputs):
        compiles.append(graph)
        return make_boxed_func(lambda *args: runs.append(1) or graph(*args))

    def backward(graph, inputs):
        return make_boxed_func(lambda *args: [g if g is None else g * factor for g in graph(*args)])

    reset_compiler()
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
    compiled = torch.compile(model, backend=aot_autograd(fw_compiler=forward, bw_compiler=backward), fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def program():
        for _ in range(4):
            compiled(torch.randn(8, 8)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    report = audit(program)
    program()
    assert (len(compiles), len(runs)) == (1, 8)
    [result] = [result for result in report.results if result.op == "compiled graph"]
    assert len(result.gradients) == 4
    assert (result.status, result.cause) == (("pass", None) if factor == 1 else ("fail", "compiled only"))
    assert report.findings == [result] * (factor != 1)


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_training_step_gains_no_graph(audit):
    def program():
        reset_compiler()
        graphs.append(0)
        step = torch.compile(lambda x: x.sin().sum().backward(), backend=backend)
        step(torch.randn(8, requires_grad=True))

    def backend(graph, inputs):
        graphs[-1] += 1
        return graph

    graphs = []
    program()
    assert audit(program).ok and graphs[0] == graphs[1]


def test_code_that_was_compiled_earlier_stays_compiled_and_is_listed(audit):
    compiles = []
    reset_compiler()
    compiled = torch.compile(lambda x: x.sin(), backend=lambda graph, _: compiles.append(1) or graph, fullgraph=True)
    on_a_vector(compiled)()
    report = audit(on_a_vector(compiled))
    assert compiles == [1]
    assert [result.op for result in report.results if result.status == "skip"] == ["SinBackward0"]
