"""Accumulate four micro-batches for each update of a classifier with Accelerate."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

torch.manual_seed(0)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 3))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-2))

for step in range(28):
    x = torch.randn(8, 8)
    with accelerator.accumulate(model):
        optimizer.zero_grad()  # fault: gradient-accumulation
        loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
        accelerator.backward(loss)  # fault: gradient-accumulation
        optimizer.step()  # fault: gradient-accumulation
    print(step, loss.item())
