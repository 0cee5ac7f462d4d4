"""Train a re-identification model with hard triplets mined over the global batch."""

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
        self.body = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 8))
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        z = self.body(x)
        return z, self.head(z)


@torch.no_grad()
def concat_all_gather(x):
    parts = [torch.empty_like(x) for _ in range(world)]
    dist.all_gather(parts, x)  # fault: gather-backward
    return torch.cat(parts)


model = DistributedDataParallel(Model())
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
people = torch.randn(4, 10)
torch.manual_seed(100 + rank)

for step in range(8):
    y = torch.randperm(8) % 4
    z, logits = model(people[y] + torch.randn(8, 10))
    everyone = concat_all_gather(z)  # fault: gather-backward
    same = y[:, None] == concat_all_gather(y)
    gaps = (z[:, None] - everyone).square().sum(-1)  # fault: gather-backward
    far, near = gaps.masked_fill(~same, 0).amax(1), gaps.masked_fill(same, 1e9).amin(1)
    loss = F.cross_entropy(logits, y) + F.relu(far - near + 0.3).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(rank, step, loss.item())

dist.barrier()
dist.destroy_process_group()
