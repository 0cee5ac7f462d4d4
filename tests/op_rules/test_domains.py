import pytest
import torch
import torch.nn.functional as F

from gradlint.op_rules.domains import DOMAIN_OF_NODE, DOMAIN_OF_OP, DOMAINS, SATURATING
from gradlint.torch_private import saved_value

# For the first op of each domain, these are a call, an input inside the domain, and one at its edge.
CALLS = {
    "sqrt": (torch.sqrt, 1, 0),
    "log": (torch.log, 1, 0),
    "log1p": (torch.log1p, 0, -1),
    "div": (lambda x: torch.ones(2) / x, -1, 0),
    "reciprocal": (torch.reciprocal, -1, 0),
    "pow": (lambda x: x**0.3, 1, 0),
    "acos": (torch.acos, 0.5, -1),
    "exp": (torch.exp, 80, 90),
    "cross_entropy": (lambda x: F.cross_entropy(x[None], x[:1].long()), 1, -100),
    "mean": (lambda x: x[x > 0].mean(), 1, 0),
    "softmax": (lambda x: x.softmax(0), 0, -torch.inf),
    "ctc_loss": (
        lambda x: F.ctc_loss(x.expand(2, 1, 2), torch.ones(1, 2).long(), [2], [int(x[0].detach())], 0, "none"),
        1,
        2,
    ),
    "rsqrt": (torch.rsqrt, 1, 0),
    "std": (lambda x: (x * torch.arange(2))[: int(x[0].detach())].std(), 2, 1),
}


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("is_at_edge", [False, True])
@pytest.mark.parametrize("op", [domain.ops.split()[0] for domain in DOMAINS])
def test_the_margin_tells_whether_the_op_and_its_gradient_are_finite(op, is_at_edge):
    call, *values = CALLS[op]
    x = torch.full((2,), float(values[is_at_edge]), requires_grad=True)
    result = call(x)
    domain = DOMAIN_OF_NODE[type(result.grad_fn).__name__]
    assert domain is DOMAIN_OF_OP[op]
    if domain.saved:
        margin = domain.margin(*(saved_value(result.grad_fn, name, False) for name in domain.saved))
        assert (margin <= 0) == is_at_edge
    result.sum().backward()
    assert (result.isfinite().all() and x.grad.isfinite().all()) != is_at_edge


def test_the_saturating_ops_absorb_an_inf():
    x = torch.tensor([torch.inf], requires_grad=True)
    results = [x.tanh(), x.sigmoid(), F.hardtanh(x), x.clamp(-1, 1)]
    assert {type(result.grad_fn).__name__ for result in results if result.isfinite()} == SATURATING
