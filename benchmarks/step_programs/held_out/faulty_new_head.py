"""Adapt a residual network to five new classes."""

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.resnet import BasicBlock

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 8, 3), BasicBlock(8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 100))
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)  # fault: untrained-weights
model[-1] = nn.Linear(8, 5)  # fault: untrained-weights

for step in range(10):
    images, labels = torch.randn(8, 3, 10, 10), torch.randint(5, (8,))
    loss = F.cross_entropy(model(images), labels)  # fault: untrained-weights
    model.zero_grad()
    loss.backward()
    optimizer.step()  # fault: untrained-weights
    print(step, loss.item())
