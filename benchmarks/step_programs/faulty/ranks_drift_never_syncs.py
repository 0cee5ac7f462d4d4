"""The test for the last micro-batch is off by one, so every backward pass runs under `no_sync`."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

ACCUMULATE = 2


def train_step(model, optimizer, batches):
    for number, x in enumerate(batches):
        last = number == ACCUMULATE  # fault: replica-drift
        with nullcontext() if last else model.no_sync():  # fault: replica-drift
            loss = F.cross_entropy(model(x), x[:, :3].argmax(1)) / ACCUMULATE  # fault: replica-drift
            loss.backward()  # fault: replica-drift
    optimizer.step()  # fault: replica-drift
    optimizer.zero_grad()


def main():
    torch.manual_seed(dist.get_rank())
    model = DDP(nn.Sequential(nn.Linear(10, 20), nn.ReLU(), nn.Linear(20, 3)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for batches in torch.randn(12, ACCUMULATE, 8, 10):
        train_step(model, optimizer, batches)
    print(f"rank {dist.get_rank()}: weights sum to {sum(p.sum().item() for p in model.parameters()):.4f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.barrier()
    dist.destroy_process_group()
