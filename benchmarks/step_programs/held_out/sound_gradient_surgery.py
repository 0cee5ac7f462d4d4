"""Train two tasks on one trunk, projecting away the parts of their gradients that conflict."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
trunk = nn.Sequential(nn.Linear(6, 16), nn.Tanh())
heads = nn.ModuleList([nn.Linear(16, 1), nn.Linear(16, 2)])
params = [*trunk.parameters(), *heads.parameters()]
optimizer = torch.optim.Adam(params, 1e-2)

for step in range(10):
    x = torch.randn(20, 6)
    h = trunk(x)
    losses = [F.mse_loss(heads[0](h), x[:, :1] * x[:, 1:2]), F.cross_entropy(heads[1](h), (x[:, 0] > 0).long())]
    flat = []
    for loss in losses:
        optimizer.zero_grad()
        loss.backward(retain_graph=True)
        flat.append(torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in params]))
    a, b = flat
    conflict = a.dot(b).clamp(max=0)
    merged = a - conflict / b.dot(b) * b + b - conflict / a.dot(a) * a
    for p, piece in zip(params, merged.split([p.numel() for p in params]), strict=True):
        p.grad = piece.view_as(p).clone()
    optimizer.step()
    print(step, [loss.item() for loss in losses])
