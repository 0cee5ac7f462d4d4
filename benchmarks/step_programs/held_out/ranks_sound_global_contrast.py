"""Train image and text towers on the whole global batch, each rank scaling its own share of the gradient."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Linear(12, 16), nn.GELU(), nn.Linear(16, 8))
        self.text = nn.EmbeddingBag(40, 8)

    def forward(self, pixels, words):
        return F.normalize(self.image(pixels), dim=1), F.normalize(self.text(words), dim=1)


def gather(x):
    parts = [torch.empty_like(x) for _ in range(world)]
    dist.all_gather(parts, x.detach())
    parts[rank] = x
    return torch.cat(parts)


model = DistributedDataParallel(Towers())
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
torch.manual_seed(100 + rank)

for step in range(8):
    images, texts = model(torch.randn(6, 12), torch.randint(40, (6, 5)))
    logits = gather(images) @ gather(texts).T / 0.1
    labels = torch.arange(len(logits))
    loss = (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
    optimizer.zero_grad()
    # Every rank has the full loss, so the ranks' gradients must be summed, where DDP averages.
    (loss * world).backward()
    optimizer.step()
    print(rank, step, loss.item())

dist.barrier()
dist.destroy_process_group()
