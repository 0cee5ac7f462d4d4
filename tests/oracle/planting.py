"""Inputs, planted faults and verdicts, for the tests that reach the oracle through `check`."""

import torch

import gradlint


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
