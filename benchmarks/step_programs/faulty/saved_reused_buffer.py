"""A loader refills one NumPy buffer, so the first view of each batch is overwritten before the backward pass."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Views:
    def __init__(self, shape):
        self.rng = np.random.default_rng(0)
        self.buffer = np.empty(shape, dtype=np.float32)

    def draw(self, batch):
        self.buffer[:] = batch * (self.rng.random(batch.shape) < 0.6)  # fault: saved-state
        return torch.from_numpy(self.buffer)  # fault: saved-state


model = nn.Sequential(nn.Linear(10, 20), nn.ReLU(), nn.Linear(20, 3))
optimizer = torch.optim.SGD(model.parameters(), 0.2)
views = Views((16, 10))
for x in torch.randn(8, 16, 10):
    labels = x[:, :3].argmax(1)
    first = model(views.draw(x.numpy()))  # fault: saved-state
    second = model(views.draw(x.numpy()))  # fault: saved-state
    loss = F.cross_entropy(first, labels) + F.cross_entropy(second, labels) + F.mse_loss(first, second)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
