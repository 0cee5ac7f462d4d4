"""Meta-learn an initialisation for sine waves by feeding weight differences to an outer optimizer."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
meta = nn.Sequential(nn.Linear(1, 24), nn.Tanh(), nn.Linear(24, 1))
outer = torch.optim.Adam(meta.parameters(), 1e-2)

for task in range(4):
    amplitude, phase = 1 + torch.rand(()), 3 * torch.rand(())
    learner = copy.deepcopy(meta)
    inner = torch.optim.SGD(learner.parameters(), 0.02)
    for _ in range(2):
        x = 6 * torch.rand(10, 1) - 3
        loss = F.mse_loss(learner(x), amplitude * torch.sin(x + phase))
        inner.zero_grad()
        loss.backward()
        inner.step()
    for p, adapted in zip(meta.parameters(), learner.parameters(), strict=True):
        p.grad = p.data - adapted.data
    outer.step()
    outer.zero_grad()
    print(task, loss.item())
