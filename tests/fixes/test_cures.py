"""A cure follows from the cause, applies only under its conditions, and is claimed only after it has worked."""

import os
import shutil
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import gradlint
from gradlint.errors import InputError
from gradlint.probes import Input, Workload
from gradlint.probes.registry import installed
from gradlint.report import cures, store
from gradlint.report.display import Report
from gradlint.results import Environment, Result
from gradlint.scan.cases import configured, make_case
from gradlint.scan.run_case import examine
from gradlint.torch_private import EagerDispatchMode, op_name, reset_compiler, unregister
from tests.oracle.planting import spoiled

pytestmark = pytest.mark.usefixtures("one_thread")
CPU = torch.device("cpu")
UPCAST = "conv2d/cpu/bfloat16/upcast"


def examined(name, axes=None, seed=0, **settings):
    return examine(make_case(configured(installed().find(name), settings), axes, seed), CPU)


class Kernels(EagerDispatchMode):
    """Lists the ops that reach the backend, each with the dtype of its first argument."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op_name(op), getattr(args[0], "dtype", None)))
        return op(*args, **(kwargs or {}))


def kernels_of(fn, warm_up=False):
    """A cure's first call also runs torch's own kernel, to learn the form of its results."""
    if warm_up:
        fn()
    with Kernels() as kernels:
        fn()
    return kernels.seen


def convolve(dtype):
    return F.conv2d(torch.ones(1, 1, 3, 3, dtype=dtype), torch.ones(1, 1, 2, 2, dtype=dtype))


def is_upcast(dtype=torch.bfloat16):
    return ("convolution", torch.float32) in kernels_of(lambda: convolve(dtype))


@pytest.mark.parametrize(
    ("probe", "settings", "axes", "cure"),
    [
        ("index", {"dtype": "bfloat16", "indices": 24000, "rows": 3}, {}, "index/cpu/bfloat16/upcast"),
        ("batch_norm", {"dtype": "bfloat16"}, {"values": "offset"}, "batch_norm/cpu/bfloat16/upcast"),
        ("batch_norm_1d", {}, {"weight.layout": "sliced"}, "batch_norm/cpu/float32/contiguous:weight"),
        (
            "masked_attention",
            {"mask": "empty-rows", "fill": "min"},
            {},
            "scaled_dot_product_attention/cpu/float32/math-attention:float-mask",
        ),
        ("masked_attention", {"mask": "empty-rows"}, {}, "scaled_dot_product_attention/cpu/float32/formula"),
        ("adamw", {"target": "fused"}, {"grad.layout": "transposed"}, "AdamW/cpu/float32/unfused:strided"),
        ("grad_scaler", {"target": "fused", "skip_first": True}, {}, "SGD/cpu/float32/unfused:scaler"),
        ("scatter_reduce", {"reduce": "prod", "short_index": True}, {}, "scatter_reduce/cpu/float32/formula"),
        ("interpolate", {"scale": 2.01, "height": 70, "width": 90}, {}, "upsample_nearest2d/cpu/float32/formula"),
        ("nll_loss", {"pixels": 5}, {"input.layout": "transposed"}, "nll_loss_nd/cpu/float32/contiguous:self"),
        ("embedding", {"dtype": "bfloat16", "indices": 4096, "tokens": "hot"}, {}, "embedding"),
    ],
)
def test_a_stock_fault_gets_the_cure_of_its_cause_and_passes_with_it(probe, settings, axes, cure):
    result = examined(probe, axes, **settings)
    if not result.is_finding:
        pytest.skip("this torch does not have the fault")
    assert result.cure == cure and result.change
    with gradlint.patch(result):
        assert examined(probe, axes, seed=1, **settings).status == "pass"
    assert examined(probe, axes, **settings).is_finding


def test_a_fault_that_no_remedy_avoids_gets_no_cure(monkeypatch):
    wrong = spoiled(lambda gradient: gradient * 1.5)
    workload = Workload(lambda input: F.gelu(wrong(input)), {"input": Input((8, 16))})
    monkeypatch.setattr(installed().find("gelu"), "workload", lambda self: workload)
    result = examined("gelu", {"input.layout": "transposed"}, seed=77, dtype="bfloat16")
    assert (result.status, result.cure, result.change) == ("fail", None, None)


def test_an_op_that_no_table_names_is_cured_by_what_the_trials_show():
    """The fault is planted below autograd, where a backend's kernel is."""
    library = torch.library.Library("aten", "IMPL")

    def wrong_on_strides(grad, input):
        exact = grad * input.sigmoid() * (1 + input * (1 - input.sigmoid()))
        return exact if grad.is_contiguous() else 2 * exact

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("silu_backward", wrong_on_strides, "CPU")
    try:
        result = examined("silu", {"grad_output.layout": "transposed", "input.layout": "sliced"}, seed=78)
    finally:
        unregister(library)
    assert (result.cause, result.cure) == ("layout-dependent", "silu/cpu/float32/contiguous:grad_output")
    assert result.change.startswith("y.register_hook")


def test_a_cure_applies_to_its_dtype_and_device_alone_and_keeps_the_dtype_of_the_result():
    with gradlint.patch(UPCAST):
        assert is_upcast() and convolve(torch.bfloat16).dtype == torch.bfloat16
        assert not is_upcast(torch.float16)
    with gradlint.patch("conv2d/cuda/bfloat16/upcast"):
        assert not is_upcast()
    assert not is_upcast()


def test_an_upcast_elementwise_op_promotes_as_it_did():
    half = torch.ones(3, dtype=torch.float16)
    with gradlint.patch("div/cpu/float16/upcast"):
        dtypes = [(half / other).dtype for other in (half, 2, torch.tensor(2.0), torch.ones(3))]
    assert dtypes == [torch.float16] * 3 + [torch.float32]


def test_results_keep_the_dtypes_and_the_memory_order_that_torch_gives():
    half, heads = torch.ones(2, 3, dtype=torch.bfloat16), torch.randn(2, 6, 4, 8).transpose(1, 2)
    image = torch.randn(2, 4, 3, 5).to(memory_format=torch.channels_last)

    def forms():
        results = [
            F.log_softmax(half, 1, dtype=torch.float32),
            F.cross_entropy(half, half.float()),
            F.scaled_dot_product_attention(heads, heads, heads, torch.zeros(6, 6)),
            F.group_norm(image, 2),
        ]
        return [(result.dtype, result.stride()) for result in results]

    stock, attention = forms(), "scaled_dot_product_attention/cpu/float32/math-attention"
    upcast = [f"{op}/cpu/bfloat16/upcast" for op in ("log_softmax", "cross_entropy_loss")]
    with gradlint.patch(*upcast, attention, "group_norm/cpu/float32/contiguous"):
        assert forms() == stock


def test_frozen_statistics_are_not_written_and_a_lookup_with_no_gradient_is_not_upcast():
    norm, half = torch.nn.BatchNorm1d(3).bfloat16().eval(), torch.ones(4, 3, dtype=torch.bfloat16)
    with gradlint.patch("batch_norm/cpu/bfloat16/upcast", "index/cpu/bfloat16/upcast"):
        saves_them = (norm.weight * norm.running_var).sum()
        (saves_them + norm(half).sum()).backward()
        assert ("index", torch.bfloat16) in kernels_of(lambda: half[torch.zeros(2).long()])


def test_a_cured_op_may_run_between_two_compiled_graphs():
    @torch.compile(backend="aot_eager")
    def broken(x):
        for _ in range(2):
            x = F.batch_norm(x, None, None, training=True)
            torch._dynamo.graph_break()
        return x

    with gradlint.patch("batch_norm/cpu/bfloat16/upcast"):
        assert broken(torch.randn(4, 3).bfloat16()).dtype == torch.bfloat16


def test_blocks_may_overlap_and_each_keeps_its_cure_until_it_ends():
    first, second = gradlint.patch(UPCAST), gradlint.patch(UPCAST, "conv2d/cpu/float16/upcast")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert is_upcast() and is_upcast(torch.float16)
    second.__exit__(None, None, None)
    assert not is_upcast() and not is_upcast(torch.float16)


def test_attention_leaves_its_backend_only_for_the_kind_of_mask_that_failed():
    query = torch.randn(1, 1, 4, 8)

    def is_flash(mask):
        seen = kernels_of(lambda: F.scaled_dot_product_attention(query, query, query, mask), warm_up=True)
        return any("flash" in name for name, _ in seen)

    with gradlint.patch("scaled_dot_product_attention/cpu/float32/math-attention:float-mask"):
        assert [is_flash(mask) for mask in (None, torch.ones(4, 4).bool(), torch.zeros(4, 4))] == [True, True, False]


@pytest.mark.parametrize("is_strided", [False, True])
def test_a_fused_optimizer_stays_fused_while_its_tensors_are_laid_out_alike(is_strided):
    param = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last).requires_grad_()
    param.grad = torch.randn(2, 3, 4, 5) if is_strided else torch.randn_like(param)
    expected = param.detach() - 0.5 * param.grad
    optimizer = torch.optim.SGD([param], 0.5, fused=True)
    with gradlint.patch("SGD/cpu/float32/unfused:strided"):
        assert any("fused" in name for name, _ in kernels_of(optimizer.step)) != is_strided
    torch.testing.assert_close(param.detach(), expected)


def test_what_an_op_writes_to_an_upcast_copy_reaches_the_original():
    norm, total = torch.nn.BatchNorm1d(3, momentum=1.0).bfloat16(), torch.zeros(1, dtype=torch.bfloat16)
    with gradlint.patch("batch_norm/cpu/bfloat16/upcast", "index_put_/cpu/bfloat16/upcast"):
        norm(torch.full((4, 3), 5.0, dtype=torch.bfloat16))
        returned = total.index_put_((torch.zeros(1024).long(),), torch.ones(1024).bfloat16(), accumulate=True)
    assert norm.running_mean.tolist() == [5.0] * 3
    assert returned is total and total.item() == 1024


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_cure_holds_in_a_checkpoint_under_autocast_and_before_an_op_in_place(reentrant):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3), torch.nn.InstanceNorm2d(4), torch.nn.ReLU(inplace=True))
    input = torch.randn(1, 2, 8, 8, requires_grad=True)
    with gradlint.patch(UPCAST, "instance_norm/cpu/bfloat16/upcast,contiguous"):
        with torch.autocast("cpu", torch.bfloat16):
            output = checkpoint(model, input, use_reentrant=reentrant)
        seen = kernels_of(output.float().square().sum().backward)
    assert output.dtype == torch.bfloat16 and input.grad.isfinite().all()
    assert {dtype for name, dtype in seen if name.startswith("convolution")} == {torch.float32}


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing_to_one_column_matches_doing_each_axis_by_itself(mode):
    image = torch.randn(1, 2, 9, 3, generator=torch.Generator().manual_seed(0))
    shorter = F.interpolate(image, (4, 3), mode=mode, antialias=True)
    with gradlint.patch(f"_upsample_{mode}2d_aa/cpu/float32/formula"):
        cured = F.interpolate(image, (4, 1), mode=mode, antialias=True)
    torch.testing.assert_close(cured, F.interpolate(shorter, (4, 1), mode=mode, antialias=True))


def test_an_uncompiled_op_is_left_out_of_the_graphs():
    graphs = []

    def backend(graph, inputs):
        graphs.append([getattr(node.target, "__name__", node.target) for node in graph.graph.nodes])
        return graph

    with gradlint.patch("avg_pool2d/cpu/float32/uncompiled"):
        torch.compile(lambda x: F.avg_pool2d(x.sin(), 2).cos(), backend=backend)(torch.randn(1, 1, 4, 4))
    names = {name for graph in graphs for name in graph}
    assert {"sin", "cos"} <= names and "avg_pool2d" not in names


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_cure_reaches_the_code_that_is_compiled_inside_its_block_and_no_other(backend):
    """The compiler remembers which kernels it chose for an op, and Inductor keeps what it traced on disk."""
    if backend == "inductor" and os.name == "nt" and not shutil.which("cl"):
        pytest.skip("Inductor needs MSVC on the path")

    def compiled_gradient():
        reset_compiler()
        table = torch.zeros(2, 4, dtype=torch.bfloat16, requires_grad=True)
        rows = torch.compile(lambda x, ids: x[ids], backend=backend)(table, torch.zeros(1024).long())
        rows.backward(torch.ones_like(rows))
        return table.grad[0, 0].item()

    before = compiled_gradient()
    with gradlint.patch("index/cpu/bfloat16/upcast"):
        assert compiled_gradient() == 1024
    assert compiled_gradient() == before


def report_with(*names):
    results = [Result(id=str(n), probe="p", dtype="float32", status="fail", cure=name) for n, name in enumerate(names)]
    return Report(environment=Environment(torch="2.0+x", device="cpu"), results=results)


def test_patch_takes_a_report_or_its_path_and_one_with_no_cure_patches_nothing(tmp_path):
    path = tmp_path / "scan.json"
    path.write_text(report_with(UPCAST, None).model_dump_json())
    for wanted in report_with(UPCAST), path, str(path):
        with gradlint.patch(wanted):
            assert is_upcast()
    table = torch.zeros(1, 1, dtype=torch.bfloat16, requires_grad=True)

    def gradient():
        return torch.autograd.grad(F.embedding(torch.zeros(1024).long(), table).sum(), table)[0].item()

    with gradlint.patch(report_with(None)):
        inside = gradient()
    assert inside == gradient()


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ("conv2d/upcast", "expected OP/DEVICE/DTYPE/REMEDY"),
        ("conv2d/cpu/bfloat16/upcats", "did you mean 'upcast'"),
        ("conv9d/cpu/bfloat16/upcast", "has no such op"),
        ("os.system/cpu/bfloat16/upcast", "has no such op"),
        ("conv2d/abacus/bfloat16/upcast", "no device 'abacus'"),
        ("conv2d/cpu/tensor/upcast", "unknown dtype"),
        ("RMSprop/cpu/float32/unfused", "unknown fused optimizer"),
        ("missing.json", "cannot read it"),
        (3, "takes reports"),
    ],
)
def test_a_bad_cure_is_refused_and_nothing_stays_patched(wanted, message):
    with pytest.raises(InputError, match=message), gradlint.patch(UPCAST, wanted):
        pass
    assert not is_upcast()


def test_saved_runs_add_up_their_cures_for_each_torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for report in report_with(UPCAST, "embedding"), report_with(), report_with("SGD/cpu/float32/unfused"):
        store.save(report)
    assert cures.saved(store.FOLDER, "2.0+x") == ["SGD/cpu/float32/unfused", UPCAST]
    assert cures.saved(store.FOLDER, "2.1") == []
