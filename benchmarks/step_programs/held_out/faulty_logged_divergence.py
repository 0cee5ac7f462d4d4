"""Train a variational autoencoder while keeping the parts of its loss for the log."""

import torch
from torch import nn

torch.manual_seed(0)
encoder, decoder = nn.Linear(12, 8), nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 12))
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 1e-2)

for step in range(8):
    x = torch.randn(16, 12)
    mean, log_var = encoder(x).chunk(2, 1)
    z = mean + (0.5 * log_var).exp() * torch.randn_like(mean)
    error = (decoder(z) - x).square().sum(1).mean()
    kl = 0.5 * (mean.square() + log_var.exp() - 1 - log_var).sum(1).mean()
    stats = {"error": error.item()}
    stats["kl"] = kl.item()  # fault: constant-loss-term
    loss = error + 4.0 * stats["kl"]  # fault: constant-loss-term
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, stats)
