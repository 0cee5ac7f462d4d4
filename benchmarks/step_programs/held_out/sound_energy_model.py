"""Fit a spectrally normalised energy model with Langevin samples from a persistent buffer."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import spectral_norm

torch.manual_seed(0)
energy = nn.Sequential(
    spectral_norm(nn.Linear(2, 24)), nn.SiLU(), spectral_norm(nn.Linear(24, 24)), nn.SiLU(), nn.Linear(24, 1)
)
optimizer = torch.optim.Adam(energy.parameters(), 1e-3, betas=(0.0, 0.999))
replay = 4 * torch.rand(128, 2) - 2


def langevin(x):
    energy.requires_grad_(False).eval()
    x.requires_grad_()
    for _ in range(5):
        x.data.add_(0.05 * torch.randn_like(x))
        energy(x).sum().backward()
        x.data.add_(x.grad.data.clamp_(-0.3, 0.3), alpha=-0.5).clamp_(-2, 2)
        x.grad.zero_()
    energy.requires_grad_(True).train()
    return x.detach()


for step in range(8):
    slots = torch.randperm(128)[:24]
    fake = langevin(replay[slots])
    replay[slots] = fake
    high, low = energy(fake), energy(F.normalize(torch.randn(24, 2), dim=1))
    loss = low.mean() - high.mean() + 0.1 * (low.square() + high.square()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
