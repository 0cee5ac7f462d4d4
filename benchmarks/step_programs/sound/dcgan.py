"""A DCGAN on 16 by 16 images, whose discriminator takes two backward passes a step."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
BATCH, LATENT = 8, 12


def init_weights(module):
    if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
        nn.init.normal_(module.weight.data, 0.0, 0.02)
    elif isinstance(module, nn.BatchNorm2d):
        nn.init.normal_(module.weight.data, 1.0, 0.02)
        module.bias.data.zero_()


generator = nn.Sequential(
    nn.ConvTranspose2d(LATENT, 16, 4, bias=False),
    nn.BatchNorm2d(16),
    nn.ReLU(True),
    nn.ConvTranspose2d(16, 8, 4, 2, 1, bias=False),
    nn.BatchNorm2d(8),
    nn.ReLU(True),
    nn.ConvTranspose2d(8, 1, 4, 2, 1, bias=False),
    nn.Tanh(),
).apply(init_weights)
discriminator = nn.Sequential(
    nn.Conv2d(1, 8, 4, 2, 1, bias=False),
    nn.LeakyReLU(0.2, True),
    nn.Conv2d(8, 16, 4, 2, 1, bias=False),
    nn.BatchNorm2d(16),
    nn.LeakyReLU(0.2, True),
    nn.Conv2d(16, 1, 4, bias=False),
    nn.Flatten(0),
).apply(init_weights)
opt_g = torch.optim.Adam(generator.parameters(), 2e-4, betas=(0.5, 0.999))
opt_d = torch.optim.Adam(discriminator.parameters(), 2e-4, betas=(0.5, 0.999))
criterion = nn.BCEWithLogitsLoss()

for step in range(6):
    real = F.interpolate(torch.randn(BATCH, 1, 4, 4), size=16, mode="bilinear").tanh()
    label = torch.ones(BATCH)

    discriminator.zero_grad()
    loss_real = criterion(discriminator(real), label)
    loss_real.backward()
    fake = generator(torch.randn(BATCH, LATENT, 1, 1))
    loss_fake = criterion(discriminator(fake.detach()), label.fill_(0))
    loss_fake.backward()
    opt_d.step()

    generator.zero_grad()
    loss_g = criterion(discriminator(fake), label.fill_(1))
    loss_g.backward()
    opt_g.step()
    print(f"step {step}: D {loss_real.item() + loss_fake.item():.3f} G {loss_g.item():.3f}")
