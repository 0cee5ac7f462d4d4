"""Translate between two image domains with a CycleGAN and a pool of past fakes."""

import itertools
import random

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
random.seed(0)


def generator():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.InstanceNorm2d(8),
        nn.ReLU(True),
        nn.Conv2d(8, 3, 3, padding=1),
        nn.Tanh(),
    )


def critic():
    return nn.Sequential(nn.Conv2d(3, 8, 4, 2, 1), nn.LeakyReLU(0.2, True), nn.Conv2d(8, 1, 3))


def from_pool(pool, images):
    chosen = []
    for image in images.detach():
        if len(pool) < 6:
            pool.append(image)
        elif random.random() < 0.5:
            slot = random.randrange(len(pool))
            pool[slot], image = image, pool[slot]
        chosen.append(image)
    return torch.stack(chosen)


to_b, to_a, critic_a, critic_b = generator(), generator(), critic(), critic()
critics = nn.ModuleList([critic_a, critic_b])
opt_g = torch.optim.Adam(itertools.chain(to_a.parameters(), to_b.parameters()), 2e-4, betas=(0.5, 0.999))
opt_d = torch.optim.Adam(critics.parameters(), 2e-4, betas=(0.5, 0.999))
pool_a, pool_b = [], []

for step in range(6):
    a, b = torch.rand(3, 3, 12, 12), -torch.rand(3, 3, 12, 12)
    fake_b, fake_a = to_b(a), to_a(b)
    critics.requires_grad_(False)
    opt_g.zero_grad()
    fooling = (critic_a(fake_a) - 1).square().mean() + (critic_b(fake_b) - 1).square().mean()
    cycle = F.l1_loss(to_a(fake_b), a) + F.l1_loss(to_b(fake_a), b)
    (fooling + 10 * cycle).backward()
    opt_g.step()
    critics.requires_grad_(True)
    opt_d.zero_grad()
    for net, real, fake in [(critic_a, a, from_pool(pool_a, fake_a)), (critic_b, b, from_pool(pool_b, fake_b))]:
        loss = (net(real) - 1).square().mean() + net(fake).square().mean()
        (0.5 * loss).backward()
    opt_d.step()
    print(step, cycle.item())
