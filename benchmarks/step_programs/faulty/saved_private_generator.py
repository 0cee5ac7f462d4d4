"""A checkpointed block draws its drop-path mask from a generator of its own, so the recomputation draws another."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.generator = torch.Generator().manual_seed(seed)

    def forward(self, x):
        keep = torch.rand(len(x), 1, generator=self.generator) < 0.7  # fault: saved-state
        return x + self.branch(x) * keep / 0.7  # fault: saved-state


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(10, 16), nn.Linear(16, 3)
        self.blocks = nn.ModuleList(Block(seed) for seed in range(2))

    def forward(self, x):
        h = self.stem(x)
        for block in self.blocks:
            h = checkpoint(block, h, use_reentrant=True)  # fault: saved-state
        return self.head(h)


model = Network()
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for x in torch.randn(8, 16, 10):
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"loss {loss.item():.4f}")
