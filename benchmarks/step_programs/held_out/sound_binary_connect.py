"""Train with binary weights in the passes and real-valued weights in the update."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(12, 32), nn.Hardtanh(), nn.Linear(32, 32), nn.Hardtanh(), nn.Linear(32, 3))
binary = [model[0].weight, model[2].weight]
optimizer = torch.optim.Adam(model.parameters(), 1e-2)

for step in range(10):
    x = torch.randn(32, 12)
    real = [w.data.clone() for w in binary]
    for w in binary:
        w.data.copy_(w.data.sign() * w.data.abs().mean())
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    for w, kept in zip(binary, real, strict=True):
        w.data.copy_(kept)
    optimizer.step()
    for w in binary:
        w.data.clamp_(-1, 1)
    print(step, loss.item())
