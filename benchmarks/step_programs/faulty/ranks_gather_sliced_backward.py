"""A custom gather's backward keeps its own slice and drops what the other ranks' losses owe to it."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x)  # fault: gather-backward
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, grad):
        return grad.chunk(dist.get_world_size())[dist.get_rank()]  # fault: gather-backward


def retrieval_loss(queries, passages):
    scores = queries @ Gather.apply(passages).T  # fault: gather-backward
    positive = (queries * passages).sum(1)
    return (scores.logsumexp(1) - positive).mean()


def main():
    torch.manual_seed(dist.get_rank())
    encoder = DDP(nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 8)))
    optimizer = torch.optim.SGD(encoder.parameters(), 0.2)
    for x in torch.randn(6, 8, 12):
        loss = retrieval_loss(*encoder(torch.cat([x, x + 0.3 * torch.randn_like(x)])).chunk(2))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"rank {dist.get_rank()}: loss {loss.item():.4f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.barrier()
    dist.destroy_process_group()
