"""Fit a normalising flow with data-dependent initialisation and couplings that start at zero."""

import math

import torch
from torch import nn

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(4))
        self.log_scale = nn.Parameter(torch.zeros(4))
        self.mix = nn.Parameter(torch.linalg.qr(torch.randn(4, 4))[0].contiguous())
        self.net = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 4))
        nn.init.zeros_(self.net[-1].weight)
        nn.init.zeros_(self.net[-1].bias)
        self.ready = False

    def forward(self, x):
        if not self.ready:
            self.shift.data.copy_(-x.detach().mean(0))
            self.log_scale.data.copy_(-x.detach().std(0).log())
            self.ready = True
        a, b = (((x + self.shift) * self.log_scale.exp()) @ self.mix).chunk(2, 1)
        s, t = self.net(a).chunk(2, 1)
        s = torch.sigmoid(s + 2)
        log_det = self.log_scale.sum() + torch.slogdet(self.mix)[1] + s.log().sum(1)
        return torch.cat([a, (b + t) * s], 1), log_det


flow = nn.ModuleList(Block() for _ in range(3))
optimizer = torch.optim.Adamax(flow.parameters(), 5e-3)

for step in range(10):
    z = (torch.randint(16, (48, 4)) + torch.rand(48, 4)) / 16
    log_p = -4 * math.log(16)
    for block in flow:
        z, log_det = block(z)
        log_p = log_p + log_det
    log_p = log_p - 0.5 * (z.square() + math.log(2 * math.pi)).sum(1)
    bits = -log_p.mean() / (4 * math.log(2))
    flow.zero_grad()
    bits.backward()
    optimizer.step()
    print(step, bits.item())
