"""The discriminator is cleared after its step, so the generator's backward pass leaks into its next one."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

generator = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
discriminator = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
opt_g = torch.optim.Adam(generator.parameters(), 5e-3)
opt_d = torch.optim.Adam(discriminator.parameters(), 5e-3)


def train_discriminator(real):
    fake = generator(torch.randn(len(real), 4)).detach()
    loss = F.softplus(-discriminator(real)).mean() + F.softplus(discriminator(fake)).mean()
    loss.backward()  # fault: gradient-accumulation
    opt_d.step()  # fault: gradient-accumulation
    opt_d.zero_grad()  # fault: gradient-accumulation
    return loss.item()


def train_generator(count):
    loss = F.softplus(-discriminator(generator(torch.randn(count, 4)))).mean()
    loss.backward()  # fault: gradient-accumulation
    opt_g.step()
    opt_g.zero_grad()
    return loss.item()


for real in 2 + 0.5 * torch.randn(6, 32, 2):
    print(f"D {train_discriminator(real):.4f} G {train_generator(len(real)):.4f}")
