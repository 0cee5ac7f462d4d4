"""The drop-in ops as torch.library ops: registration, compilation, autocast, checkpointing, and torch's interface."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from gradlint import ops
from gradlint.native.first_use import samples
from gradlint.torch_private import TorchDispatchMode

# Each op, the kernel whose sample arguments fit it, and which of them are differentiated.
OPS = {
    "roi_align": ("roi_align", [0]),
    "roi_align_backward": ("roi_align_backward", [0]),
    "embedding": ("embedding", [0]),
    "embedding_backward": ("embedding_backward", []),
    "embedding_bag": ("embedding_bag", [0, 4]),
    "offset2bag": ("embedding_bag", []),
    "embedding_bag_backward": ("embedding_bag_backward", []),
    "embedding_bag_factor_backward": ("embedding_bag_factor_backward", []),
    "layer_norm": ("layer_norm", [0, 2, 3]),
    "layer_norm_backward": ("layer_norm_backward", []),
    "batch_norm_stats": ("batch_norm_stats", []),
    "batch_norm_gather_stats_with_counts": ("batch_norm_gather_stats_with_counts", []),
    "batch_norm_elemt": ("batch_norm_elemt", []),
    "batch_norm_backward_reduce": ("batch_norm_backward_reduce", []),
    "batch_norm_backward_elemt": ("batch_norm_backward_elemt", []),
    "non_finite_check_and_unscale_": ("unscale", []),
    "update_scale_": ("update_scale", []),
}


@pytest.mark.parametrize("name", OPS)
def test_opcheck(name):
    if name == "non_finite_check_and_unscale_" and torch.__version__ < "2.5":
        pytest.skip("this torch cannot trace a custom op that changes a list of tensors")
    kernel, differentiated = OPS[name]
    op = getattr(torch.ops.gradlint, name).default
    arguments = samples(kernel, torch.bfloat16)[0]
    arguments += {"embedding": (2, True), "embedding_bag": (False,)}.get(name, ())
    arguments = arguments[:4] if name == "batch_norm_backward_reduce" else arguments
    arguments = (*arguments[1:3], 8, False) if name == "offset2bag" else arguments
    for position in differentiated:
        arguments[position].requires_grad_()
    torch.library.opcheck(op, arguments)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.gain = torch.nn.Parameter(torch.randn(9, 8)), torch.nn.Parameter(torch.randn(8))
        self.linear, self.norm = torch.nn.Linear(8, 8), ops.SyncBatchNorm(8)
        self.indices, self.boxes = torch.randint(9, (6, 5)), torch.tensor([[0, 0.5, 1, 3, 4.25]])

    def forward(self, shift):
        bags = ops.embedding_bag(self.indices, self.table, mode="max") + ops.embedding_bag(self.indices, self.table)
        hidden = self.linear(ops.embedding(self.indices, self.table, padding_idx=0) + bags[:, None] + shift)
        maps = self.norm(ops.layer_norm(hidden, [8], self.gain).permute(2, 0, 1)[None])
        return ops.roi_align(maps, self.boxes, 3)


def results(wrap=lambda model: model):
    model = Model()
    output = wrap(model)(torch.zeros(8, requires_grad=True))
    (output.float() * torch.linspace(-1, 2, 9).view(3, 3)).sum().backward()
    return output, [parameter.grad for parameter in model.parameters()], model.norm.running_mean


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_to_one_graph(dynamic):
    torch.compiler.reset()
    compiled = results(torch.compile(backend="aot_eager", fullgraph=True, dynamic=dynamic))
    torch.testing.assert_close(compiled, results())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    checkpointed = results(lambda model: lambda shift: checkpoint(model, shift, use_reentrant=reentrant))
    torch.testing.assert_close(checkpointed[:2], results()[:2])


def test_a_dispatch_mode_sees_the_ops_and_a_negative_view_is_resolved():
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **kwargs or {})

    seen, table = [], torch.randn(3, 2, requires_grad=True)
    with Names():
        ops.embedding(ROW, table).sum().backward()
    assert {"gradlint.embedding.default", "gradlint.embedding_backward.default"} <= set(seen)
    assert torch.equal(ops.embedding(ROW, torch._neg_view(table)), -table[:2])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_tangent_is_refused_and_not_dropped():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        ops.layer_norm(forward_ad.make_dual(TABLE, TABLE), [2])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "wrap",
    [lambda jvp: jvp, torch.no_grad(), torch.compile(backend="aot_eager")],
    ids=["eager", "no_grad", "compiled"],
)
def test_torch_func_jvp_is_refused(wrap):
    def jvp(table):
        return torch.func.jvp(lambda table: ops.embedding(ROW, table), (table,), (table,))

    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="has no jvp"):
        wrap(jvp)(TABLE)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_tangent_of_grad_output_is_refused():
    table = TABLE.clone().requires_grad_()
    output = ops.embedding(ROW, table)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        torch.autograd.grad(output, table, forward_ad.make_dual(TABLE[:2], TABLE[:2]))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.int8])
def test_a_table_of_another_dtype_is_looked_up(dtype):
    assert torch.equal(ops.embedding(ROW, TABLE.to(dtype)), TABLE[:2].to(dtype))


def test_autocast_gives_half_activations_and_float32_gradients():
    output, grads, _ = results(lambda model: torch.autocast("cpu", torch.bfloat16)(model.forward))
    assert output.dtype == torch.bfloat16
    assert {grad.dtype for grad in grads} == {torch.float32}
    own, exact = (torch.cat([grad.flatten() for grad in each]) for each in (grads, results()[1]))
    assert (own - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("name", ["embedding", "embedding_bag", "layer_norm", "roi_align", "SyncBatchNorm"])
def test_signatures_are_torchs(name):
    home = pytest.importorskip("torchvision.ops") if name == "roi_align" else torch.nn if name[0] == "S" else F
    own, stock = (
        [(p.name, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (ops, home)
    )
    assert own[: len(stock)] == stock


TABLE, ROW, GRID = torch.ones(3, 2), torch.tensor([0, 1]), torch.tensor([[0, 1]])


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("embedding", (torch.tensor([3]), TABLE), {}),
        ("embedding", (ROW.float(), TABLE), {}),
        ("embedding", (ROW, TABLE[0]), {}),
        ("embedding", (ROW, TABLE), {"padding_idx": 3}),
        ("embedding_bag", (GRID + 2, TABLE), {}),
        ("embedding_bag", (ROW, TABLE), {}),
        ("embedding_bag", (GRID, TABLE, ROW), {}),
        ("embedding_bag", (GRID, TABLE), {"mode": "min"}),
        ("embedding_bag", (GRID, TABLE), {"mode": "max", "scale_grad_by_freq": True}),
        ("embedding_bag", (GRID, TABLE), {"per_sample_weights": torch.ones(1, 2)}),
        ("embedding_bag", (GRID, TABLE), {"mode": "sum", "per_sample_weights": torch.ones(2)}),
        ("embedding_bag", (GRID, TABLE), {"padding_idx": -4}),
        ("layer_norm", (TABLE, [3]), {}),
        ("layer_norm", (TABLE, []), {}),
        ("layer_norm", (TABLE, [2], torch.ones(3)), {}),
        ("layer_norm", (TABLE, [2], torch.ones(2).half()), {}),
    ],
)
def test_errors_are_of_torchs_kind(name, arguments, options):
    with pytest.raises((RuntimeError, ValueError, IndexError, AssertionError)) as stock:
        getattr(F, name)(*arguments, **options)
    with pytest.raises(stock.type):
        getattr(ops, name)(*arguments, **options)


@pytest.mark.parametrize("name", ["embedding", "embedding_bag"])
@pytest.mark.parametrize("options", [{"max_norm": 1.0}, {"sparse": True}])
def test_max_norm_and_sparse_gradients(name, options):
    outcomes = []
    for module in (ops, F):
        table = torch.arange(6.0).view(3, 2).requires_grad_()
        output = getattr(module, name)(GRID, table, **options)
        outcomes.append((output, table, torch.autograd.grad(output.sum(), table)))
    torch.testing.assert_close(*outcomes)


def test_a_backward_pass_that_saved_the_scale_notices_its_update():
    scale = torch.tensor([4.0])
    scaled = torch.ones(1, requires_grad=True) * scale
    ops.update_scale_(scale, torch.zeros(1, dtype=torch.int32), torch.zeros(1), 2.0, 0.5, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        scaled.backward()


def test_a_bad_offset_is_refused_where_there_is_no_bag():
    with pytest.raises(RuntimeError, match="offsets must start at 0"):
        ops.embedding_bag(torch.tensor([0, 1]), torch.ones(5, 3), torch.tensor([7]), include_last_offset=True)


def test_a_plain_call_skips_torchs_layers_and_gives_the_same_bits_as_one_under_a_mode():
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs or {})

    plain = results()
    with Passing():
        layered = results()
    assert "Generated" in layered[0].grad_fn.name() and "Generated" not in plain[0].grad_fn.name()
    torch.testing.assert_close(plain, layered, rtol=0, atol=0)


def test_an_op_without_a_derivative_says_so():
    mean, _ = torch.ops.gradlint.batch_norm_stats(torch.ones(3, 2, requires_grad=True), 1e-5)
    with pytest.raises(RuntimeError, match="derivative of gradlint's batch_norm_stats"):
        mean.sum().backward()
