"""A residual network with dropout and batch norm, trained under reentrant and then non-reentrant checkpoints."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.branch = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(inplace=True),
            nn.Dropout(0.2),
            nn.Conv2d(channels, channels, 1),
        )

    def forward(self, x):
        out = self.branch(x)
        out += x
        return F.relu(out, inplace=True)


class Network(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.blocks = nn.ModuleList(Residual(8) for _ in range(3))
        self.head = nn.Linear(8, 3)

    def forward(self, images):
        h = self.stem(images)
        for block in self.blocks:
            h = checkpoint(block, h, use_reentrant=self.reentrant)
        return self.head(h.mean((2, 3)))


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for _ in range(5):
        images = torch.randn(8, 3, 6, 6)
        loss = F.cross_entropy(model(images), images.mean((2, 3)).argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


for reentrant in (True, False):
    print(f"reentrant={reentrant}: loss {train(Network(reentrant)):.3f}")
