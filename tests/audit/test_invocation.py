import torch

from gradlint.audit.capture.invocation import Invocation
from gradlint.call.call import Call
from gradlint.oracle.reference.runs import Reference


def test_a_move_to_an_accelerator_is_replayed_on_the_host():
    """By the op behind `x.to("cuda")`, since that method asks for a driver first."""
    x, grad_output = torch.randn(5, requires_grad=True), torch.randn(5)
    options = {"device": torch.device("cuda:0"), "dtype": torch.float16, "non_blocking": True}
    call = Invocation("torch", "to", torch.ops.aten._to_copy.default, (x,), options)
    exact = Reference(Call(call, call.take_tensors()), {"output": grad_output}).exact
    assert torch.equal(exact.outputs["output"], x.double()) and torch.equal(
        exact.gradients["input"], grad_output.double()
    )


def test_a_positional_argument_does_not_take_the_name_of_a_keyword():
    x = torch.randn(3, 4)
    call = Invocation("torch", "std", torch.Tensor.std, (x, 1), {"unbiased": False})
    assert torch.equal(call(**call.take_tensors()), x.std(1, unbiased=False))


def test_a_slice_keeps_the_bound_that_a_tensor_had_at_the_call():
    x, stop = torch.randn(5), torch.tensor(2)
    call = Invocation("torch", "getitem", torch.Tensor.__getitem__, (x, slice(stop)), {})
    stop += 1
    assert torch.equal(call(**call.take_tensors()), x[:2]) and not call.obstacle


def test_calls_share_a_key_only_if_their_tensors_and_options_are_alike():
    def key(*tensors, dim=0):
        return Invocation("torch", "cat", torch.cat, (list(tensors),), {"dim": dim}).key

    x, y = torch.ones(2, 2), torch.zeros(2, 2)
    assert key(x, y) == key(y, x)
    assert len({key(x, y), key(x, x), key(x, y.T), key(x, y.half()), key(x, y, dim=1)}) == 5
