import ctypes
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import gradlint
from gradlint.probes.catalogue import PROBES
from gradlint.repro.script import code
from gradlint.results import Environment
from gradlint.scan.cases import configured, make_case
from gradlint.scan.run_case import examine


def leaf(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).requires_grad_()


def result_of(fn, *inputs, **options):
    return gradlint.check(fn, *inputs, **options).results[0]


def poke(tensor, index):
    """Writes one float32 as native code would, at any distance from the tensor's start."""
    ctypes.c_float.from_address(tensor.data_ptr() + 4 * index).value = 7.0


def exp_with(in_forward=lambda x, y: None, in_backward=lambda y, grad: None):
    """Returns a right exp, which also does something else once it has computed its results."""

    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = torch.empty(x.shape, dtype=x.dtype).copy_(x.exp())
            ctx.save_for_backward(y)
            in_forward(x, y)
            return y.clone()

        @staticmethod
        def backward(ctx, grad):
            (y,) = ctx.saved_tensors
            result = grad * y
            in_backward(y, grad)
            return result

    return Exp.apply


FAULTS = {
    "its input": exp_with(in_forward=lambda x, y: x.data.zero_()),
    "its input ": exp_with(in_forward=lambda x, y: x.detach().numpy().fill(0)),
    "saved_tensors[0]": exp_with(in_backward=lambda y, grad: y.data.zero_()),
    "overwrites grad_output": exp_with(in_backward=lambda y, grad: poke(grad, 0)),
    "backward overwrites grad_output": exp_with(in_backward=lambda y, grad: grad.zero_()),
    "past the end of input": exp_with(in_forward=lambda x, y: poke(x, x.numel() + 1000)),
    "before the start of input": exp_with(in_forward=lambda x, y: poke(x, -1)),
    "past the end of grad_output": exp_with(in_backward=lambda y, grad: poke(grad, grad.numel())),
    "that its forward allocates": exp_with(in_forward=lambda x, y: poke(y, y.numel() + 100)),
}


@pytest.mark.parametrize("reference", [None, torch.exp])
@pytest.mark.parametrize("words", FAULTS)
def test_a_bad_write_is_a_finding_though_the_results_are_right(words, reference):
    x = leaf(4, 6)
    result = result_of(FAULTS[words], x, reference=reference)
    assert (result.status, result.cause) == ("fail", "overwrite")
    assert words in result.message and "the gradient of" not in result.message
    assert torch.equal(x, leaf(4, 6))


def test_a_write_to_a_gap_shows():
    sliced = torch.randn(4, 12)[:, :6].requires_grad_()
    assert "between the elements" in result_of(exp_with(in_forward=lambda x, y: poke(x, 7)), sliced).message


def test_an_overwrite_inside_a_model_is_blamed_for_the_wrong_gradient():
    shared = result_of(lambda x: (x.sin() + FAULTS["backward overwrites grad_output"](x)).sin(), leaf(4, 6))
    saved = result_of(lambda x: FAULTS["its input"](x.tanh()), leaf(4, 6))
    for result, words in ((shared, "Exp overwrites its grad_output"), (saved, "a saved tensor")):
        assert result.cause == "overwrite" and words in result.message and "the gradient of x" in result.message


def test_a_fault_of_the_first_call_alone_is_still_found():
    factors = iter([2.0])

    def warms_up(x):
        y, factor = x.sin(), next(factors, 1.0)
        y.register_hook(lambda grad: grad * factor)
        return y

    assert result_of(warms_up, leaf(4, 6)).cause == "varies between runs"


def test_an_overwritten_constant_is_a_finding():
    def clobbers(x, mask):
        result = x * mask.clone()
        mask.data.zero_()
        return result

    assert "its input mask" in result_of(clobbers, leaf(4, 6), torch.rand(4, 6)).message


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x.data.mul_(2)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Queue(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(4, 6))

    def forward(self, x):
        self.seen.data.copy_(x.detach())
        return x.sin()


@pytest.mark.parametrize(
    ("fn", "others"),
    [
        (Doubled.apply, ()),
        (torch.relu_, ()),
        (exp_with(in_backward=lambda y, grad: y.zero_()), ()),
        (exp_with(in_forward=lambda x, y: torch.empty(2).resize_(5000).zero_()), ()),
        (lambda x: checkpoint(exp_with(), x, use_reentrant=False), ()),
        (lambda x, mean, var: F.batch_norm(x, mean, var, training=True), (torch.zeros(6), torch.ones(6))),
        (lambda x, index: F.embedding(index, x, max_norm=0.5), (torch.tensor([[0, 1], [1, 3]]),)),
        (lambda x, unused: x.sin(), (torch.full((2, 2), torch.nan),)),
        (Queue(), ()),
    ],
)
def test_a_write_that_is_declared_or_by_design_passes(fn, others):
    result = result_of(fn, leaf(4, 6), *others)
    assert result.status == "pass", result.message


@pytest.mark.parametrize("fault", ["its input", "backward overwrites grad_output", "past the end of input"])
def test_a_probe_finds_it_and_its_reproducer_shows_it(fault, monkeypatch, tmp_path, capsys):
    def run(script):
        (tmp_path / "script.py").write_text(script, encoding="utf-8")
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(tmp_path / "script.py"), run_name="__main__")
        return ended.value.code

    probe = next(probe for probe in PROBES if probe.name == "layer_norm")
    with monkeypatch.context() as patch:
        patch.setattr(F, "layer_norm", lambda x, shape, w, b, *a, **k: FAULTS[fault](x) if x.itemsize == 4 else x.exp())
        result = examine(make_case(configured(probe, {})), torch.device("cpu"))
        assert (result.status, result.cause) == ("fail", "overwrite")
        script = code(result, Environment(torch=torch.__version__, device="cpu"))
        assert run(script) == 1 and "WRONG: it" in capsys.readouterr().out
    assert run(script) == 0


def test_a_harmless_write_in_the_simplest_case_does_not_hide_wrong_results_in_others():
    def spoil(y, grad):
        grad.zero_()

    def exp(x):
        y = exp_with(in_backward=spoil)(x)
        return y if x.is_contiguous() else y + (x - x.detach()) / 2

    report = gradlint.check(exp, leaf(4, 6), sweep=["layout"])
    assert "this one call are right. Results are wrong in" in " ".join(str(report).split())
