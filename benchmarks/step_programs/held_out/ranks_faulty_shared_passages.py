"""Train a retriever whose queries are scored against the passages of every rank."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = DistributedDataParallel(nn.Sequential(nn.EmbeddingBag(60, 16), nn.Tanh(), nn.Linear(16, 8)))
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
torch.manual_seed(100 + rank)

for step in range(8):
    words = torch.randint(60, (6, 8))
    queries, passages = F.normalize(model(torch.cat([words[:, :4], words[:, 4:]])), dim=1).chunk(2)
    parts = [torch.empty_like(passages) for _ in range(world)]
    dist.all_gather(parts, passages.detach())  # fault: gather-backward
    parts[rank] = passages
    scores = queries @ torch.cat(parts).T / 0.1  # fault: gather-backward
    loss = F.cross_entropy(scores, torch.arange(6) + 6 * rank)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(rank, step, loss.item())

dist.barrier()
dist.destroy_process_group()
