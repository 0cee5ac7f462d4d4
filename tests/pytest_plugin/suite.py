"""A user's test suite, for test_plugin.py to run.

The start of a name says what `--gradlint` makes of a test that passes without it: `wrong` fails, `sound` is judged
whole, `tolerated` has a finding and passes, `unjudged` has a gap, and `quiet` has nothing to judge.
"""

import copy
import inspect
import random
import subprocess
import sys
import threading
import unittest
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.autograd.gradcheck import GradcheckError

import gradlint

# The suite runs under `-W error`, and some versions of torch warn in these tests.
torch_warns = pytest.mark.filterwarnings("ignore")


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor * ctx.saved_tensors[0] ** 2, None


class Abs(torch.autograd.Function):
    """Its backward is right only for positive inputs."""

    @staticmethod
    def forward(ctx, x):
        return x.abs()

    @staticmethod
    def backward(ctx, grad):
        return grad.clone()


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


class WrongInFloat32(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + (x.dtype == torch.float32)

    @staticmethod
    def backward(ctx, grad):
        return grad


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape or (6,), dtype=dtype, generator=torch.Generator().manual_seed(0)).requires_grad_()


def wrong_pass():
    Cube.apply(leaf(), 2.0).sum().backward()


def test_wrong_backward():
    Cube.apply(leaf(), 2.0).sum().backward()  # the line of the finding


def test_wrong_autograd_grad():
    x = leaf()
    torch.autograd.grad(Cube.apply(x, 2.0).sum(), x)


def test_wrong_within_the_tolerance_of_gradcheck():
    assert gradcheck(lambda x: Cube.apply(x, 3.1), leaf(dtype=torch.float64), rtol=0.1)


def test_wrong_nan_from_a_smooth_forward():
    Cube.apply(leaf(), float("nan")).sum().backward()


def test_wrong_on_later_values():
    for sign in (1, 1, -1):
        Abs.apply((sign * (1 + leaf().detach().abs())).requires_grad_()).sum().backward()


def test_wrong_after_many_passes():
    for size in range(1, 41):
        leaf(size).sum().backward()
    wrong_pass()


def test_wrong_after_forward_passes_alone():
    for _ in range(10):
        Cube.apply(leaf(), 2.0)
    wrong_pass()


def test_wrong_op_of_torch():
    x = leaf(4096, 8, dtype=torch.bfloat16)
    x[torch.zeros(4096, dtype=torch.long)].backward(torch.ones(4096, 8, dtype=torch.bfloat16))


def test_wrong_saved_tensor():
    x = leaf()
    y = x.sin()
    x.data.mul_(2)
    y.sum().backward()


@pytest.fixture
def output():
    return Cube.apply(leaf(), 2.0)


def test_wrong_forward_in_a_fixture(output):
    output.sum().backward()


def test_wrong_after_its_own_watch():
    with gradlint.watch(save=False):
        leaf().sum().backward()
    wrong_pass()


@torch_warns
def test_wrong_when_compiled():
    torch.compile(lambda x: Cube.apply(x, 2.0).sum(), backend="aot_eager")(leaf()).backward()


@pytest.mark.gradlint(ignore="sum")
def test_wrong_beside_what_is_ignored():
    wrong_pass()


@pytest.mark.gradlint(references={Cube: lambda x, factor: x**2})
def test_wrong_against_a_formula():
    Cube.apply(leaf(), 3.0).sum().backward()


class TestCase(unittest.TestCase):
    def test_wrong_in_unittest(self):
        wrong_pass()

    def test_wrong_in_a_subtest(self):
        for factor in (3.0, 2.0):
            with self.subTest(factor=factor):
                Cube.apply(leaf(), factor).sum().backward()

    def test_fails_by_itself_in_unittest(self):
        wrong_pass()
        self.assertEqual("its own", "failure")

    @unittest.expectedFailure
    def test_xfail_in_unittest(self):
        wrong_pass()
        self.fail()


def test_fails_by_itself():
    wrong_pass()
    raise KeyError("its own failure")


def test_fails_its_gradcheck():
    gradcheck(lambda x: Cube.apply(x, 2.0), leaf(dtype=torch.float64))


@pytest.mark.xfail
def test_xfail():
    wrong_pass()
    raise KeyError


@pytest.mark.xfail
def test_xpass():
    wrong_pass()


def test_skips():
    wrong_pass()
    pytest.skip()


@pytest.fixture
def broken():
    wrong_pass()
    raise KeyError


def test_errs_in_a_fixture(broken):
    pass


def test_tolerated_gradcheck_that_must_fail():
    with pytest.raises(GradcheckError):
        gradcheck(lambda x: Cube.apply(x, 2.0), leaf(dtype=torch.float64))


def test_tolerated_straight_through():
    Round.apply(leaf()).sum().backward()


@pytest.mark.gradlint(ignore=["Cube"])
def test_sound_but_for_what_is_ignored():
    wrong_pass()


@torch_warns
def test_sound_gradcheck_costs_one_more_pass():
    function = mock.Mock(side_effect=lambda x: Cube.apply(x, 3.0).softmax(0))
    assert gradcheck(function, leaf(100, dtype=torch.float64), check_batched_grad=True)
    assert function.call_count <= 204


def test_sound_gradgradcheck():
    assert gradgradcheck(torch.tanh, leaf(dtype=torch.float64))


def test_sound_complex_gradcheck():
    assert gradcheck(torch.exp, leaf(dtype=torch.complex128))


def test_sound_jacobian():
    assert torch.autograd.functional.jacobian(torch.tanh, leaf(100)).shape == (100, 100)


def test_sound_steps_that_no_training_loop_would_make():
    model, unused = nn.Linear(6, 6), nn.Linear(6, 6)
    optimizer = torch.optim.Adam([*model.parameters(), *unused.parameters()])
    for _ in range(50):
        loss = model(leaf(6, 6)).softmax(0).square().sum() + unused(leaf()).sum().detach()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def test_sound_beside_a_wrong_forward_alone():
    WrongInFloat32.apply(leaf())
    leaf().sin().sum().backward()


def test_sound_generators_and_flags():
    def draws():
        return torch.rand(3).tolist(), random.random()

    torch.manual_seed(1), random.seed(1)
    nn.functional.dropout(torch.ones(6))
    expected = draws()
    torch.manual_seed(1), random.seed(1)
    nn.functional.dropout(leaf()).sum().backward()
    assert gradcheck(torch.sin, leaf(dtype=torch.float64))
    assert draws() == expected


def test_sound_warnings_and_errors(recwarn):
    x = leaf()
    y = x.exp().sum()
    y.backward()
    assert not recwarn.list
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()
    with pytest.raises(RuntimeError, match="must match"):
        x + leaf(5)
    with pytest.raises(TypeError, match="unsupported operand"):
        x + object()
    with pytest.warns(UserWarning, match="not a leaf"):
        assert y.grad is None


def test_sound_after_a_backward_pass_that_raised():
    hidden = leaf().sin()
    loss = (hidden.exp() * 2).sum()
    with hidden.register_hook(lambda grad: 1 / 0), pytest.raises(ZeroDivisionError):
        loss.backward(retain_graph=True)
    loss.backward()


def test_sound_frees_and_copies_its_tensors():
    model = nn.Linear(6, 2)
    y = model(leaf()).tanh()
    y.sum().backward()
    reference = weakref.ref(y)
    del y
    assert reference() is None
    assert copy.deepcopy(model).weight.equal(model.weight)


def test_sound_compiled_once():
    backend = mock.Mock(side_effect=lambda graph, inputs: graph.forward)
    compiled = torch.compile(lambda x: x.sin().sum(), backend=lambda *given: backend(*given), fullgraph=True)
    for _ in range(3):
        compiled(leaf()).backward()
    assert backend.call_count == 1


@pytest.mark.filterwarnings("ignore:Guards may run slower")
def test_sound_compiled_layer_of_torch():
    graphs, layer = [], nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)
    compiled = torch.compile(layer, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    compiled(leaf(3, 2, 4)).backward(leaf(3, 2, 4).detach())
    assert len(graphs) == 1


def scripted(x):
    return x.sin() * 2


@torch_warns
def test_sound_torchscript():
    torch.jit.CompilationUnit(inspect.getsource(scripted)).scripted(leaf()).sum().backward()
    if hasattr(torch.jit, "script"):
        torch.jit.script(scripted)(leaf()).sum().backward()
        torch.jit.trace(nn.Linear(6, 2), leaf())(leaf()).sum().backward()
        torch.jit.script(nn.TransformerEncoderLayer(4, 2, 8))


def test_unjudged_nan_on_purpose():
    x = torch.tensor([0.0, -1.0], requires_grad=True)
    (2 * x).sqrt().sum().backward()
    assert not x.grad.isfinite().any()


def test_unjudged_torch_func():
    assert torch.func.vmap(torch.func.grad(torch.sin))(torch.zeros(3)).tolist() == [1, 1, 1]


def test_unjudged_batched_backward():
    jacobian = torch.autograd.functional.jacobian(torch.tanh, torch.zeros(3), vectorize=True)
    assert jacobian.equal(torch.eye(3))


def test_unjudged_thread():
    thread = threading.Thread(target=wrong_pass)
    thread.start()
    thread.join()


def test_unjudged_after_the_limit():
    for _ in range(40):
        leaf().sum().backward()
    wrong_pass()


def test_quiet_forward_alone():
    assert WrongInFloat32.apply(leaf()).log().isnan().any()


def test_quiet_export():
    torch.fx.symbolic_trace(nn.Linear(6, 2))
    assert torch.export.export(nn.Linear(6, 2), (leaf(),)).module()(leaf()).shape == (2,)


def test_quiet_subprocess():
    subprocess.run([sys.executable, "-c", "import sys; sys.exit('gradlint' in sys.modules)"], check=True)


def test_quiet_own_check():
    assert not gradlint.check(Cube.apply, leaf(), 2.0).ok
    gradlint.assert_gradients(Cube.apply, leaf(), 3.0)


def test_quiet_own_watch():
    with gradlint.watch(save=False) as watcher:
        wrong_pass()
    assert [result.op for result in watcher.report.findings] == ["Cube"]


@pytest.mark.gradlint(skip=True)
def test_quiet_by_marker():
    wrong_pass()


class TestUnderAWatchOfTheirOwn:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def watching(cls):
        with gradlint.watch(save=False) as watcher:
            yield
        assert watcher.report.findings

    def test_quiet_first(self):
        wrong_pass()

    def test_quiet_second(self):
        wrong_pass()
