"""Fit a tabular regressor over two epochs of a data loader."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
inputs = torch.randn(80, 6)
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1))
optimizer = torch.optim.RMSprop(model.parameters(), 1e-3)

for epoch in range(2):
    optimizer.zero_grad()  # fault: gradient-accumulation
    for x, y in loader:
        loss = F.smooth_l1_loss(model(x), y)
        loss.backward()  # fault: gradient-accumulation
        optimizer.step()  # fault: gradient-accumulation
    print(epoch, loss.item())
