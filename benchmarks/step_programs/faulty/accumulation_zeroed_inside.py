"""Gradients are cleared before every micro-batch, so each step sees only the last of four."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


def train_epoch(model, loader, optimizer, accumulate):
    for number, (x, y) in enumerate(loader, 1):
        optimizer.zero_grad()  # fault: gradient-accumulation
        loss = F.cross_entropy(model(x), y) / accumulate
        loss.backward()
        if number % accumulate == 0:
            optimizer.step()
    return loss.item()


features = torch.randn(192, 10)
loader = DataLoader(TensorDataset(features, features[:, :3].argmax(1)), batch_size=8)
model = nn.Sequential(nn.Linear(10, 20), nn.ReLU(), nn.Linear(20, 3))
print(f"loss {train_epoch(model, loader, torch.optim.Adam(model.parameters(), 1e-2), 4):.4f}")
