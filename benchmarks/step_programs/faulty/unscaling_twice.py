"""Gradients are divided by the scale for clipping, and the scaler divides them again at the step."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def unscale_and_clip(parameters, scaler, max_norm):
    inverse = 1 / scaler.get_scale()
    for parameter in parameters:
        parameter.grad.mul_(inverse)  # fault: unscaling
    return nn.utils.clip_grad_norm_(parameters, max_norm)


model = nn.Sequential(nn.Linear(10, 20), nn.ReLU(), nn.Linear(20, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
for x in torch.randn(8, 16, 10):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = F.mse_loss(model(x), x[:, :1])
    scaler.scale(loss).backward()
    norm = unscale_and_clip(list(model.parameters()), scaler, 5.0)  # fault: unscaling
    scaler.step(optimizer)  # fault: unscaling
    scaler.update()
print(f"loss {loss.item():.4f} norm {norm:.4f}")
