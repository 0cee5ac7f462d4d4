import itertools
import threading
from contextlib import ExitStack
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import gradlint
from gradlint.errors import InputError
from gradlint.fixes.overrides import OVERRIDES
from gradlint.native import host
from gradlint.scan.config.model import Config
from gradlint.scan.run_case import examine

HOT = torch.zeros(1000, dtype=torch.long)


@pytest.fixture
def phases(monkeypatch):
    """The phases of the fixed kernels that have run."""
    seen, run = [], host.run
    monkeypatch.setattr(host, "run", lambda phase, *rest: seen.append(phase) or run(phase, *rest))
    return seen


def hot_gradient(call=lambda function, table: function(table)):
    table = torch.zeros(2, 1, dtype=torch.bfloat16, requires_grad=True)
    call(lambda t: F.embedding(HOT, t), table).sum().backward()
    return table.grad[0].item()


def is_patched(phases):
    phases.clear()
    hot_gradient()
    return bool(phases)


def test_blocks_nest_overlap_and_undo_themselves_even_after_an_error(phases):
    first, second = ExitStack(), ExitStack()
    first.enter_context(gradlint.patch("embedding"))
    second.enter_context(gradlint.patch("embedding", "layer_norm", "embedding"))
    first.close()
    assert is_patched(phases)
    second.close()
    assert not is_patched(phases)
    with pytest.raises(KeyError), gradlint.patch("embedding"):
        raise KeyError
    assert not is_patched(phases)


@pytest.mark.filterwarnings("error:(?s).*Overriding")
def test_the_dispatcher_is_left_as_it_was_found():
    pytest.importorskip("torchvision")

    def tables():
        return [torch._C._dispatch_dump_table(op) for overrides in OVERRIDES.values() for op in overrides]

    before = tables()
    with gradlint.patch():
        assert all(now != then for now, then in zip(tables(), before, strict=True))
    assert tables() == before


def test_only_the_named_ops_are_patched_and_a_wrong_name_patches_none(phases):
    with gradlint.patch("layer_norm"):
        assert not is_patched(phases)
    with pytest.raises(InputError, match="did you mean 'layer_norm'"), gradlint.patch("embedding", "layernorm"):
        pass
    assert not is_patched(phases)


def test_holds_in_other_threads_and_under_checkpointing():
    sums = []
    with gradlint.patch("embedding"):
        thread = threading.Thread(target=lambda: sums.append(hot_gradient()))
        thread.start()
        thread.join()
        sums += [hot_gradient(lambda f, t, r=r: checkpoint(f, t, use_reentrant=r)) for r in (False, True)]
    assert sums == [1000] * 3


INDICES, OFFSETS = torch.tensor([1, 3, 3, 0, 2, 3]), torch.tensor([0, 2, 2, 6])


def twice(function):
    return lambda x: torch.autograd.grad(function(x).pow(3).sum(), x, create_graph=True)[0]


def pooled(x, boxes=((0.5, 0, 3, 2.5),), size=(2, 3), ratio=-1):
    return pytest.importorskip("torchvision.ops").roi_align(x[None, None], [x.new_tensor(boxes)], size, 1.0, ratio)


CALLS = {
    "roi_align": pooled,
    "embedding": lambda x: F.embedding(INDICES.view(2, 3).int(), x, -1, scale_grad_by_freq=True),
    "embedding of a scalar": lambda x: F.embedding(INDICES[0], x),
    "roi_align, no bins": lambda x: pooled(x, size=(0, 2)),
    "roi_align, wild boxes": lambda x: pooled(x, [[0, 0, 1e20, 2], [1e20, 0, 1e20, 2], [0, 0, 2, 2]], ratio=2),
    "bag, short last offset": lambda x: F.embedding_bag(INDICES, x, OFFSETS[:3], include_last_offset=True),
    "bag, short last offset, frozen float32": lambda x: (
        x[0] * F.embedding_bag(INDICES, x.detach().float(), OFFSETS[:3], mode="sum", include_last_offset=True)
    ),
    "embedding of nothing": lambda x: F.embedding(INDICES[:0], x),
    "embedding, twice": twice(lambda x: F.embedding(INDICES, x)),
    "bag, mean": lambda x: F.embedding_bag(INDICES, x, OFFSETS, include_last_offset=True, padding_idx=0),
    "bag, max": lambda x: F.embedding_bag(INDICES.int(), x, OFFSETS.int(), mode="max"),
    "bag, sparse": lambda x: F.embedding_bag(INDICES, x, OFFSETS, sparse=True, padding_idx=0),
    "bag, weighted": lambda x: F.embedding_bag(INDICES, x, OFFSETS, mode="sum", per_sample_weights=x[0]),
    "bag, frozen": lambda x: F.embedding_bag(INDICES.view(2, 3), x.detach()) * x[0],
    "bag, aten's defaults": lambda x: torch.embedding_bag(x, INDICES, OFFSETS)[0],
    "layer_norm": lambda x: F.layer_norm(x.t(), [4], x[:, 0], x[:, 1]),
    "layer_norm, plain": lambda x: F.layer_norm(x, x.shape),
    "layer_norm, twice": twice(lambda x: F.layer_norm(x, [6], x[0], x[1])),
    "layer_norm, vmap": torch.vmap(lambda x: F.layer_norm(x, [6])),
    "layer_norm, jvp": lambda x: torch.func.jvp(lambda y: F.layer_norm(y, [6]), (x,), (x.cos(),))[1],
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_override_covers_its_whole_op(phases, call):
    def outcome():
        torch.manual_seed(0)
        x = torch.randn(4, 6, dtype=torch.float64, requires_grad=True)
        output = call(x)
        return output, torch.autograd.grad(output, x, torch.randn(output.shape, dtype=output.dtype))[0].to_dense()

    stock = outcome()
    with gradlint.patch():
        torch.testing.assert_close(outcome(), stock)
    assert phases


def test_a_complex_gradient_is_summed_by_row(phases):
    grad = torch.randn(2, 3, 5, dtype=torch.complex64).conj()
    summed = partial(torch.ops.aten.embedding_dense_backward, grad, INDICES.view(2, 3), 4, 0, False)
    stock = summed()
    with gradlint.patch("embedding"):
        torch.testing.assert_close(summed(), stock)
    assert phases


@pytest.mark.parametrize("name", ["bag, mean", "bag, max", "bag, weighted", "layer_norm"])
def test_a_forward_from_before_the_patch_can_be_finished_under_it(name):
    torch.manual_seed(0)
    x = torch.randn(4, 6, requires_grad=True)
    loss = CALLS[name](x).square().sum()
    stock = torch.autograd.grad(loss, x, retain_graph=True)
    with gradlint.patch():
        torch.testing.assert_close(torch.autograd.grad(loss, x), stock)


@pytest.mark.parametrize("op", ["_embedding_bag", "_embedding_bag_forward_only"])
@pytest.mark.parametrize(("mode", "last", "padding"), [*itertools.product(range(3), (False, True), (-1, 0))])
def test_a_bags_results_have_the_shapes_that_compiled_code_expects(op, mode, last, padding):
    arguments = (torch.ones(4, 6), INDICES, OFFSETS, False, mode, False, None, last, padding)
    with FakeTensorMode(allow_non_fake_inputs=True):
        traced = getattr(torch.ops.aten, op)(*arguments)
    with gradlint.patch("embedding_bag"):
        real = getattr(torch.ops.aten, op)(*arguments)
    assert [(t.shape, t.dtype) for t in real] == [(t.shape, t.dtype) for t in traced]


@pytest.mark.parametrize("name", ["roi_align", "embedding", "embedding_bag", "layer_norm", "grad_scaler"])
def test_the_founding_probes_have_no_finding_in_a_patched_op(name):
    if name == "roi_align":
        pytest.importorskip("torchvision")
    cases, _ = Config().narrowed([name], []).planned()
    # The patch replaces neither the ops of a composed RoIAlign nor fused SGD, which mishandles a skipped first step.
    cases = [case for case in cases if case.target != "composed"]
    cases = [case for case in cases if not (case.target == "fused" and case.params.get("skip_first"))]
    with gradlint.patch(name):
        results = [examine(case, torch.device("cpu")) for case in cases]
    assert {result.id: result.message for result in results if result.status != "pass"} == {}
    assert {result.dtype for result in results} >= {"float32", "float16", "bfloat16"}


def test_grad_scaler_steps_on_the_fixed_kernels(phases):
    weight = torch.ones(3, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], lr=0.25), torch.amp.GradScaler("cpu", 1024.0, growth_interval=1)
    history = []
    with gradlint.patch("grad_scaler"):
        for factor in (1.0, torch.inf):
            optimizer.zero_grad()
            scaler.scale(weight.sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            history.append((weight[0].item(), scaler.get_scale()))
    assert history == [(0.75, 2048), (0.75, 1024)]
    assert set(phases) == {"Unscale", "UpdateScale"}
