import torch

from gradlint.audit.capture.invocation import Invocation
from gradlint.oracle import Reference


def test_a_move_to_an_accelerator_is_replayed_on_the_host():
    """By the op behind `x.to("cuda")`, since that method asks for a driver first."""
    x, grad_output = torch.randn(5, requires_grad=True), torch.randn(5)
    options = {"device": torch.device("cuda:0"), "dtype": torch.float16, "non_blocking": True}
    call = Invocation("torch", "to", torch.ops.aten._to_copy.default, (x,), options)
    exact = Reference(call, call.take_tensors(), {"output": grad_output}).exact
    assert torch.equal(exact.outputs["output"], x.double()) and torch.equal(
        exact.gradients["input"], grad_output.double()
    )
