import random
from dataclasses import replace

import pytest
import torch

from gradlint.call import variations
from gradlint.call.arguments import Slot, filled, split
from gradlint.call.call import Call
from gradlint.call.tensors import drawn_grad_output, writable
from gradlint.device.generators import generators_preserved
from tests.oracle.planting import custom, leaf, observed


def test_a_call_repeats_itself_and_changes_neither_inputs_nor_grad_output():
    scribbling = custom(torch.clone, lambda g, x: g.mul_(2))
    x, given = leaf(4, 6), torch.ones(4, 6)
    with generators_preserved(x.device) as states:
        call = Call(
            lambda x: scribbling(writable(x).mul_(random.random()) * torch.rand(6)),
            {"x": x},
            lambda name, output: given,
            generators=states,
        )
        first, second = call.run(), call.run()
    assert first.equals(second) and first.gradients["x"].all()
    assert torch.equal(x, leaf(4, 6)) and (given == 1).all()


def test_each_variation_changes_one_thing():
    def fn(x):
        seen.append((x.dtype, x.stride(), torch.is_autocast_enabled("cpu")))
        return x * 2

    seen = []
    call = Call(
        fn, {"x": leaf(3, 4).detach().bfloat16().T.requires_grad_()}, drawn_grad_output, autocast=torch.bfloat16
    )
    run = call.run()
    assert variations.contiguous(call, run).run().equals(run)
    assert run.equals(variations.in_float32(call, run).run())
    assert seen == [(torch.bfloat16, (1, 4), True), (torch.bfloat16, (3, 1), True), (torch.float32, (1, 4), False)]


def test_a_variation_that_would_change_nothing_is_none():
    call, run = observed(torch.sin, input=leaf(3, 4))
    assert [variations.contiguous(call, run), variations.in_float32(call, run)] == [None, None]
    assert [variations.eager(call), variations.without_history(call)] == [None, None]
    assert variations.without_history(replace(call, earlier=call)).earlier is None


@pytest.mark.parametrize("value", [0.0, 1.0, -3.0])
def test_other_values_stay_in_the_domain_of_the_constant(value):
    call = Call(torch.sin, {"input": torch.full((50,), value, requires_grad=True)})
    other = variations.with_other_values(call, ["input"]).inputs["input"]
    assert other.requires_grad and len(other.unique()) == 50
    assert ((other / (value or 1) > 0) & (other / (value or 1) < 1)).all()


def test_arguments_are_named_by_their_paths_and_a_repeated_tensor_once():
    x, y = torch.ones(1), torch.zeros(1)
    template, tensors = split({"pair": [x, {"k": y}], "again": x, "dim": 1})
    assert list(tensors) == ["pair[0]", "pair[1]['k']"] and template["again"] == Slot("pair[0]")
    assert filled(template, dict(zip(tensors, "xy", strict=True))) == {
        "pair": ["x", {"k": "y"}],
        "again": "x",
        "dim": 1,
    }
