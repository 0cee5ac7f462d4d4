"""Sharpness-aware minimisation, as an optimizer that wraps SGD and shares its parameter groups."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class SAM(torch.optim.Optimizer):
    def __init__(self, params, rho=0.05, **options):
        super().__init__(params, options)
        self.rho = rho
        self.base = torch.optim.SGD(self.param_groups, **options)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self, closure):
        params = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = torch.stack([p.grad.norm() for p in params]).norm()
        for p in params:
            self.state[p]["origin"] = p.data.clone()
            p.add_(p.grad * self.rho / (norm + 1e-12))
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for p in params:
            p.data = self.state[p]["origin"]
        self.base.step()


def train_step(model, optimizer, x, y):
    def closure():
        loss = F.cross_entropy(model(x), y, label_smoothing=0.1)
        loss.backward()
        return loss

    loss = closure()
    optimizer.step(closure)
    optimizer.zero_grad()
    return loss.item()


model = nn.Sequential(nn.Linear(10, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 3))
optimizer = SAM(model.parameters(), lr=0.1, momentum=0.9)
for step in range(6):
    x = torch.randn(24, 10)
    print(f"step {step}: loss {train_step(model, optimizer, x, x[:, :3].argmax(1)):.3f}")
