"""MAML on sine waves, first-order for the first steps and second-order after them."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

torch.manual_seed(0)
TASKS, INNER_STEPS, INNER_RATE = 3, 2, 0.01


def sample_task():
    amplitude, phase = 0.5 + 2 * torch.rand(()), math.pi * torch.rand(())
    x = 8 * torch.rand(2, 10, 1) - 4
    return zip(x, amplitude * torch.sin(x + phase), strict=True)


def adapt(model, x, y, second_order):
    weights = dict(model.named_parameters())
    for _ in range(INNER_STEPS):
        loss = F.mse_loss(functional_call(model, weights, x), y)
        grads = torch.autograd.grad(loss, list(weights.values()), create_graph=second_order)
        weights = {name: w - INNER_RATE * g for (name, w), g in zip(weights.items(), grads, strict=True)}
    return weights


model = nn.Sequential(nn.Linear(1, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 1))
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
for step in range(6):
    optimizer.zero_grad()
    total = 0.0
    for _ in range(TASKS):
        support, (x, y) = sample_task()
        weights = adapt(model, *support, second_order=step >= 2)
        loss = F.mse_loss(functional_call(model, weights, x), y)
        loss.backward()
        total += loss.item()
    for parameter in model.parameters():
        parameter.grad.data.mul_(1 / TASKS)
    optimizer.step()
    print(f"step {step}: query loss {total / TASKS:.3f}")
