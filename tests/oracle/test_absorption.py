import pytest
import torch
import torch.nn.functional as F

import gradlint
from tests.oracle.planting import leaf, result, spoiled

SATURATED = {
    "cross entropy": lambda x, hot: F.cross_entropy(x, hot.argmax(1)),
    "over a middle dimension": lambda x, hot: F.cross_entropy(x.T[None], hot.argmax(1)[None]),
    "logsumexp": lambda x, hot: F.pad(-x[hot > 0][:, None], (1, 0)).logsumexp(1),
    "on logits": lambda x, hot: F.binary_cross_entropy_with_logits(-x[hot > 0], 0 * hot[hot > 0]),
    "gelu": lambda x, hot: F.gelu(-x[hot > 0] / 2),
}


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize(("name", "classes"), [*((name, 10) for name in SATURATED), ("over a middle dimension", 3000)])
def test_a_confident_model_is_no_finding_and_a_fault_in_it_is_no_pass(name, classes):
    hot = F.one_hot(torch.arange(64) % classes, classes).float()
    for margin in (8, 12, 15, 17, 20, 30):
        x = (leaf(64, classes) * 0.3 + margin * hot).detach().requires_grad_()
        assert not result(SATURATED[name], x, hot).is_finding, margin
        doubled = spoiled(lambda g: 2 * g, in_float64=False)
        assert not gradlint.check(lambda x, hot, first=doubled: SATURATED[name](first(x), hot), x, hot).ok, margin


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize(("margin", "factor"), [(12, 1.01), (13, 1.05), (14, 1.2)])
def test_the_allowance_for_many_classes_never_passes_a_fault(margin, factor):
    labels = torch.arange(32)
    x = (leaf(32, 1000) * 0.3 + margin * F.one_hot(labels, 1000)).detach().requires_grad_()
    wrong = spoiled(lambda g: g * factor, in_float64=False)
    assert result(lambda x: F.cross_entropy(wrong(x), labels), x).status != "pass"
