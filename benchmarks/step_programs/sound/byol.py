"""BYOL, where a student predicts the projections of a teacher that is its moving average."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
STEPS = 8


def projector(inputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.BatchNorm1d(32), nn.ReLU(inplace=True), nn.Linear(32, 16))


class BYOL(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(nn.Linear(20, 32), nn.GELU(), projector(32))
        self.predictor = projector(16)
        self.teacher = copy.deepcopy(self.student)

    def distance(self, first, second):
        prediction = self.predictor(self.student(first))
        with torch.no_grad():
            target = self.teacher(second)
        return 2 - 2 * F.cosine_similarity(prediction, target.detach())

    def forward(self, first, second):
        return (self.distance(first, second) + self.distance(second, first)).mean()

    def update_teacher(self, momentum):
        for new, old in zip(self.student.parameters(), self.teacher.parameters(), strict=True):
            old.data.mul_(momentum).add_(new.data, alpha=1 - momentum)


def augment(x):
    return F.dropout(x, 0.2) + 0.1 * torch.randn_like(x)


model = BYOL()
optimizer = torch.optim.SGD([*model.student.parameters(), *model.predictor.parameters()], 0.05, momentum=0.9)
for step in range(STEPS):
    x = torch.randn(16, 20)
    loss = model(augment(x), augment(x))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    model.update_teacher(1 - 0.005 * (1 + math.cos(math.pi * step / STEPS)))
    print(f"step {step}: loss {loss.item():.3f}")
