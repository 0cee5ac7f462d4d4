"""Train two tasks with DDP, weighing them by learnt uncertainties."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class Uncertainty(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_var = nn.Parameter(torch.zeros(2))

    def forward(self, output, target):
        errors = (output - target).square().mean(0)
        return (errors * (-self.log_var).exp() + self.log_var).sum()


model = DistributedDataParallel(nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2)))
criterion = Uncertainty()  # fault: replica-drift
optimizer = torch.optim.Adam([*model.parameters(), *criterion.parameters()], 2e-2)
torch.manual_seed(100 + rank)

for step in range(10):
    x = torch.randn(8, 6)
    loss = criterion(model(x), x[:, :2] + x[:, 2:4] * x[:, 4:])  # fault: replica-drift
    optimizer.zero_grad()
    loss.backward()  # fault: replica-drift
    optimizer.step()  # fault: replica-drift
    print(rank, step, criterion.log_var.tolist())

dist.barrier()
dist.destroy_process_group()
