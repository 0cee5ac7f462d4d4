"""The layers' sparsity penalties are collected with `torch.tensor` where `torch.stack` was meant."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class SparseNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(10, 20), nn.Linear(20, 20)])
        self.head = nn.Linear(20, 1)

    def forward(self, x):
        penalties = []
        for layer in self.layers:
            x = F.gelu(layer(x))
            penalties.append(x.abs().mean())
        return self.head(x).squeeze(1), torch.tensor(penalties).sum()  # fault: constant-loss-term


model = SparseNet()
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for x in torch.randn(8, 24, 10):
    prediction, penalty = model(x)
    loss = F.huber_loss(prediction, x[:, 0] * x[:, 1])
    loss += 0.5 * penalty  # fault: constant-loss-term
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"loss {loss.item():.4f}")
