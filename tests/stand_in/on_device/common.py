"""What the tests on the device share."""

import os

import pytest
import torch

PROFILE = os.environ["STAND_IN"]
DEVICE = torch.device("standin", 0)


def only_on(*profiles):
    return pytest.mark.skipif(PROFILE not in profiles, reason=f"only {' and '.join(profiles)} does this")


def drawn(*shape, dtype=torch.float32, seed=0):
    """Returns normal values on the host."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def gradients(fn, inputs, grad_output):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = fn(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, grad_output)]


def relative_error(tensor, exact):
    return ((tensor.cpu().double() - exact).norm() / exact.norm()).item()


def errors(fn, *inputs, exact_fn=None):
    """Returns the relative errors of the output and of each gradient on the device, against float64 on the host."""
    exact_fn, wide = exact_fn or fn, [tensor.double() for tensor in inputs]
    grad_output = drawn(*exact_fn(*wide).shape, dtype=inputs[0].dtype, seed=99)
    exact = gradients(exact_fn, wide, grad_output.double())
    found = gradients(fn, [tensor.to(DEVICE) for tensor in inputs], grad_output.to(DEVICE))
    return list(map(relative_error, found, exact))
