"""Fine-tune on uneven responses with a sharded optimizer, dividing by the global token count."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 16)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.out = nn.Linear(16, 30)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.size(1))
        return self.out(self.block(self.embed(ids), mask, is_causal=True))


def batch():
    ids = torch.randint(30, (3, 13))
    prompt = torch.arange(12) < torch.randint(1, 6 + 6 * rank, (3, 1))
    return ids[:, :-1], ids[:, 1:].masked_fill(prompt, -100)


model = DistributedDataParallel(Model(), gradient_as_bucket_view=True)
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=3e-3)
torch.manual_seed(100 + rank)

for step in range(6):
    batches = [batch() for _ in range(3)]
    tokens = sum((labels != -100).sum() for _, labels in batches)
    dist.all_reduce(tokens)
    for i, (ids, labels) in enumerate(batches):
        with model.no_sync() if i < 2 else nullcontext():
            loss = F.cross_entropy(model(ids).flatten(0, 1), labels.flatten())
            (loss * ((labels != -100).sum() * world / tokens)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(rank, step, loss.item())

dist.barrier()
dist.destroy_process_group()
