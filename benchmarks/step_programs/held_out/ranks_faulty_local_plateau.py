"""Train with DDP and lower the learning rate when the validation loss stops falling."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = DistributedDataParallel(nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1)))
optimizer = torch.optim.SGD(model.parameters(), 0.05)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
torch.manual_seed(100 + rank)

for step in range(12):
    x, valid = torch.randn(2, 8, 6)
    loss = F.mse_loss(model(x), x.sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # fault: replica-drift
    with torch.no_grad():
        score = F.mse_loss(model(valid), valid.sum(1, keepdim=True))
    scheduler.step(score)  # fault: replica-drift
    print(rank, step, scheduler.get_last_lr())

dist.barrier()
dist.destroy_process_group()
