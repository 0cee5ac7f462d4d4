"""Split a feed-forward block's hidden units over ranks that all see the same batch."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous().clone()
        dist.all_reduce(grad)
        return grad


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        parts = [torch.empty_like(x) for _ in range(world)]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts, -1)

    @staticmethod
    def backward(ctx, grad):
        return grad.chunk(world, -1)[rank].contiguous()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 12)
        self.head = nn.Linear(8 * world, 3)
        self.shard = [nn.Linear(12, 8) for _ in range(world)][rank]

    def forward(self, x):
        h = Scatter.apply(self.stem(x).tanh())
        return self.head(Gather.apply(F.gelu(self.shard(h))))


model = Model()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)

for step in range(8):
    x = torch.randn(16, 6)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(rank, step, loss.item())

dist.barrier()
dist.destroy_process_group()
