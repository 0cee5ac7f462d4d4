"""An autoencoder rounds its code with no straight-through estimator, so the encoder's gradient is zero."""

import torch
from torch import nn

torch.manual_seed(0)


def quantise(z, levels=8):
    return torch.round(z * levels) / levels  # fault: untrained-weights


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 4), nn.Tanh())
        self.decoder = nn.Linear(4, 12)

    def forward(self, x):
        return self.decoder(quantise(self.encoder(x)))


model = Codec()
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for x in torch.randn(10, 16, 12):
    loss = (model(x) - x).pow(2).mean()
    loss.backward()
    optimizer.step()
    model.zero_grad()
print(f"loss {loss.item():.4f}")
