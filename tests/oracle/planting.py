"""Inputs, planted faults and verdicts, for the tests of the oracle."""

import linecache
import re

import torch

import gradlint
from gradlint.call.call import Call
from gradlint.call.tensors import drawn_grad_output


def leaf(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype).requires_grad_()


def spoiled(change, *, in_float64=True):
    """An identity whose backward applies `change`."""

    class Spoiled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            return change(g.clone()) if in_float64 or g.dtype != torch.float64 else g

    return Spoiled.apply


def result(*args, **kwargs):
    (only,) = gradlint.check(*args, **kwargs).results
    return only


def custom(forward, backward):
    """A custom Function whose backward takes the grad_output and then the forward's inputs."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, g):
            return backward(g, *ctx.saved_tensors)

    return Custom.apply


def observed(fn, **inputs):
    """Returns a Call with a drawn grad_output, and one run of it."""
    call = Call(fn, inputs, drawn_grad_output)
    return call, call.run()


def line_in(message):
    """Returns the source line that a message names."""
    path, number = re.search(r" at (\S+):(\d+)", message).groups()
    return linecache.getline(path, int(number))


def closed(formula, change=lambda gradient: gradient):
    """A Function of one tensor that takes a pointer, as a kernel does, and works in float32 inside.

    Its backward applies `change` to the gradient.
    """

    def forward(x):
        assert x.data_ptr() and x.dtype != torch.float64
        return formula(x.float()).to(x.dtype)

    def backward(g, x):
        with torch.enable_grad():
            wide = x.detach().float().requires_grad_()
            return change(torch.autograd.grad(formula(wide), wide, g.float())[0].clone()).to(x.dtype)

    return custom(forward, backward)
