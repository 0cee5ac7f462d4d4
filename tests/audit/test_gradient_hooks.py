import pytest
import torch

from gradlint.audit.capture.gradient_hooks import GradientHooks
from gradlint.errors import Unsupported


def hooked(fn, x, target=None):
    """Calls `fn(x)`, and returns its result, its hooks, and the lists that they fill."""
    hooks, grad_outputs, terms = GradientHooks({"x": x}, target, autocast=False), [], []
    output = fn(x)
    hooks.register({"output": output}, None, lambda named: grad_outputs.append(named["output"]), terms.extend)
    return output, hooks, grad_outputs, terms


def test_the_hooks_see_one_calls_gradient_and_not_that_of_other_uses():
    x = torch.randn(4, requires_grad=True)
    output, _, grad_outputs, terms = hooked(torch.sin, x)
    (3 * output + x.exp()).sum().backward()
    assert torch.equal(grad_outputs[0], torch.full((4,), 3.0))
    assert len(terms) == 1 and torch.equal(terms[0][1], 3 * x.cos())


def test_an_input_that_is_used_twice_has_two_terms():
    x = torch.randn(4, requires_grad=True)
    output, hooks, _, terms = hooked(lambda x: x.sin() * x, x)
    output.sum().backward()
    assert hooks.terms == {"x": 2} and len(terms) == 2
    torch.testing.assert_close(sum(term for _, term in terms), x.grad)


def test_a_view_that_is_changed_in_place_gets_its_own_part_of_the_bases_gradient():
    base = torch.ones(6, requires_grad=True).clone()
    _, _, grad_outputs, terms = hooked(lambda view: view.mul_(2), base[2:4], target="x")
    base.backward(torch.arange(6.0))
    assert (grad_outputs[0].tolist(), terms[0][1].tolist()) == ([2, 3], [4, 6])


def test_outputs_that_feed_each_other_are_refused():
    x = torch.randn(4, requires_grad=True)
    hooks = GradientHooks({"x": x}, None, autocast=False)
    first = x.sin()
    with pytest.raises(Unsupported, match="feeds another"):
        hooks.register({"first": first, "second": first.exp()}, None, print, print)
