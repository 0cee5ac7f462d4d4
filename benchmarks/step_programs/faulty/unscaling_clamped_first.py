"""A helper clamps each gradient to a fixed range while the gradients are still scaled."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def clamp_gradients(optimizer, limit):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad.clamp_(-limit, limit)  # fault: unscaling


model = nn.Sequential(nn.Linear(10, 20), nn.SiLU(), nn.Linear(20, 3))
optimizer = torch.optim.SGD(model.parameters(), 0.2)
scaler = torch.amp.GradScaler("cpu", init_scale=4096.0)
for x in torch.randn(8, 16, 10):
    with torch.autocast("cpu", torch.float16):
        loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    scaler.scale(loss).backward()
    clamp_gradients(optimizer, 0.5)  # fault: unscaling
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
print(f"loss {loss.item():.4f}")
