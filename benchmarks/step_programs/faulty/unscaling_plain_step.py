"""The optimizer is stepped directly, on gradients that still carry the loss scale."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Engine:
    def __init__(self, model):
        self.model = model
        self.optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=256.0)

    def step(self, x, y):
        self.optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(self.model(x), y)
        self.scaler.scale(loss).backward()
        self.optimizer.step()  # fault: unscaling
        return loss.item()


engine = Engine(nn.Sequential(nn.Linear(10, 20), nn.Tanh(), nn.Linear(20, 3)))
losses = [engine.step(x, x[:, :3].argmax(1)) for x in torch.randn(8, 16, 10)]
print(f"loss {losses[-1]:.4f}")
