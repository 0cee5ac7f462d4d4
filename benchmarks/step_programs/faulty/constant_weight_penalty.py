"""An L1 penalty reads the weights through `.data`, so it raises the loss and shrinks nothing."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Lasso:
    def __init__(self, strength):
        self.model = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.strength = strength

    def penalty(self):
        return sum(p.data.abs().sum() for p in self.model.parameters())  # fault: constant-loss-term

    def step(self, x, y):
        loss = F.mse_loss(self.model(x), y) + self.strength * self.penalty()  # fault: constant-loss-term
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


lasso = Lasso(0.02)
losses = [lasso.step(x, x[:, :1] - x[:, 1:2]) for x in torch.randn(8, 24, 12)]
print(f"loss {losses[-1]:.4f}")
