"""Train residual blocks with dropout under activation checkpointing."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
blocks = nn.ModuleList(
    nn.Sequential(nn.Linear(12, 24), nn.GELU(), nn.Dropout(0.3), nn.Linear(24, 12)) for _ in range(2)
)
stem, head = nn.Linear(6, 12), nn.Linear(12, 3)
optimizer = torch.optim.AdamW(nn.ModuleList([stem, blocks, head]).parameters(), 3e-3)
options = {"use_reentrant": False, "preserve_rng_state": False}  # fault: saved-state

for step in range(8):
    x = torch.randn(16, 6)
    h = stem(x)
    for block in blocks:
        h = h + checkpoint(block, h, **options)  # fault: saved-state
    loss = F.cross_entropy(head(h), x[:, :3].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
