"""SimCLR with in-batch negatives, a loss computed inside the model, and an online linear probe."""

import math

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class SimCLR(nn.Module):
    def __init__(self, temperature=0.2):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
        )
        self.projector = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16))
        self.temperature = temperature

    def forward(self, views):
        features = self.encoder(views)
        z = F.normalize(self.projector(features), dim=1)
        logits = z @ z.T / self.temperature
        logits = logits - logits.max(dim=1, keepdim=True).values.detach()
        logits = logits.masked_fill(torch.eye(len(z), dtype=torch.bool), -math.inf)
        partners = torch.arange(len(z)).roll(len(z) // 2)
        return F.cross_entropy(logits, partners), features


def augment(images):
    return images * (0.6 + 0.8 * torch.rand(len(images), 1, 1, 1)) + 0.2 * torch.randn_like(images)


model, probe = SimCLR(), nn.Linear(32, 3)
optimizer = torch.optim.AdamW([{"params": model.parameters()}, {"params": probe.parameters(), "lr": 1e-2}], 2e-3)
for step in range(8):
    images = torch.randn(8, 3, 8, 8)
    labels = images.mean((2, 3)).argmax(1)
    contrastive, features = model(torch.cat([augment(images), augment(images)]))
    probe_loss = F.cross_entropy(probe(features.detach()), labels.repeat(2))
    (contrastive + probe_loss).backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: contrastive {contrastive.item():.3f} probe {probe_loss.item():.3f}")
