"""Learn by swapping cluster assignments that Sinkhorn iterations balance over all ranks."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(10, 24, bias=False), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 8))
        self.prototypes = nn.Linear(8, 6, bias=False)

    def forward(self, x):
        return self.prototypes(F.normalize(self.body(x), dim=1))


@torch.no_grad()
def sinkhorn(scores):
    q = (scores / 0.05).exp().T
    for _ in range(3):
        rows = q.sum(1, keepdim=True)
        dist.all_reduce(rows)
        q /= rows
        q /= q.sum(0, keepdim=True)
    return q.T


model = DistributedDataParallel(Model())
prototypes = model.module.prototypes.weight
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
torch.manual_seed(100 + rank)

for step in range(8):
    with torch.no_grad():
        prototypes.copy_(F.normalize(prototypes.data.clone(), dim=1))
    x = torch.randn(12, 10).repeat(2, 1)
    a, b = model(x + 0.2 * torch.randn_like(x)).chunk(2)
    loss = (F.cross_entropy(a / 0.1, sinkhorn(b)) + F.cross_entropy(b / 0.1, sinkhorn(a))) / 2
    optimizer.zero_grad()
    loss.backward()
    if step < 2:
        prototypes.grad = None
    optimizer.step()
    shown = loss.detach().clone()
    dist.all_reduce(shown)
    print(rank, step, shown.item() / world)

dist.barrier()
dist.destroy_process_group()
