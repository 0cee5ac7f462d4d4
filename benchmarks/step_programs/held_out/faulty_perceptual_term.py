"""Train a denoiser on a pixel loss and a perceptual loss from a fixed network."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 3, padding=1))
features = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)).requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)


def perceptual(output, target):
    with torch.no_grad():  # fault: constant-loss-term
        seen = features(output)  # fault: constant-loss-term
        wanted = features(target)
    return F.l1_loss(seen, wanted)  # fault: constant-loss-term


for step in range(8):
    clean = torch.rand(4, 3, 12, 12)
    output = model(clean + 0.1 * torch.randn_like(clean))
    pixel = F.l1_loss(output, clean)
    loss = pixel + 2 * perceptual(output, clean)  # fault: constant-loss-term
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
