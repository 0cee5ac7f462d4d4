"""A physics-informed network for a Poisson equation, started with Adam and finished with L-BFGS."""

import math

import torch
from torch import nn

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)).double()
points = torch.linspace(0, 1, 24, dtype=torch.float64)[:, None].requires_grad_()
ends = torch.tensor([[0.0], [1.0]], dtype=torch.float64)


def derivative(y):
    return torch.autograd.grad(y.sum(), points, create_graph=True)[0]


def closure():
    net.zero_grad()
    residual = derivative(derivative(net(points))) + math.pi**2 * torch.sin(math.pi * points)
    loss = residual.square().mean() + 10 * net(ends).square().mean()
    loss.backward()
    return loss


adam = torch.optim.Adam(net.parameters(), 1e-2)
for _ in range(4):
    closure()
    adam.step()

lbfgs = torch.optim.LBFGS(net.parameters(), max_iter=4, history_size=8, line_search_fn="strong_wolfe")
for step in range(4):
    print(f"step {step}: loss {lbfgs.step(closure).item():.4f}")
