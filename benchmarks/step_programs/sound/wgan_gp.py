"""A Wasserstein GAN with a gradient penalty and three critic steps to each generator step."""

import math

import torch
from torch import nn

torch.manual_seed(0)
BATCH, CRITIC_STEPS = 32, 3


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 32), nn.LeakyReLU(0.2), nn.Linear(32, 32), nn.LeakyReLU(0.2), nn.Linear(32, outputs)
    )


def ring():
    angle = torch.rand(BATCH) * 2 * math.pi
    return torch.stack([angle.cos(), angle.sin()], 1) + 0.05 * torch.randn(BATCH, 2)


def gradient_penalty(critic, real, fake):
    alpha = torch.rand(BATCH, 1)
    mixed = (alpha * real + (1 - alpha) * fake).requires_grad_()
    score = critic(mixed)
    (slope,) = torch.autograd.grad(score, mixed, torch.ones_like(score), create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


generator, critic = mlp(4, 2), mlp(2, 1)
opt_g = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.0, 0.9))
opt_c = torch.optim.Adam(critic.parameters(), 1e-3, betas=(0.0, 0.9))

for step in range(12):
    real, noise = ring(), torch.randn(BATCH, 4)
    opt_c.zero_grad()
    # The generator's share of this pass is cleared before its own step.
    fake = generator(noise)
    distance = critic(real).mean() - critic(fake).mean()
    (10 * gradient_penalty(critic, real.data, fake.data) - distance).backward()
    opt_c.step()

    if (step + 1) % CRITIC_STEPS == 0:
        opt_g.zero_grad()
        (-critic(generator(noise)).mean()).backward()
        opt_g.step()
        print(f"step {step}: distance {distance.item():.4f}")
