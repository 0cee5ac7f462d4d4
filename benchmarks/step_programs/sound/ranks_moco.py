"""MoCo, which gathers keys from every rank into a queue of negatives and gathers logits to report accuracy."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

QUEUE, BATCH = 48, 8


@torch.no_grad()
def gather(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return torch.cat(parts)


class MoCo(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Sequential(nn.Linear(12, 24, bias=False), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 8))
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(QUEUE, 8), dim=1))
        self.cursor = 0

    def forward(self, first, second):
        q = F.normalize(self.query(first), dim=1)
        with torch.no_grad():
            for source, target in zip(self.query.parameters(), self.key.parameters(), strict=True):
                target.data = 0.99 * target.data + 0.01 * source.data
            k = F.normalize(self.key(second), dim=1)
        logits = torch.cat([(q * k).sum(1, keepdim=True), q @ self.queue.clone().detach().T], 1) / 0.2
        keys = gather(k)
        self.queue[self.cursor : self.cursor + len(keys)] = keys
        self.cursor = (self.cursor + len(keys)) % QUEUE
        return logits


def main():
    torch.manual_seed(dist.get_rank())
    model = DDP(MoCo())
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9, weight_decay=1e-4)
    for step in range(8):
        x = torch.randn(BATCH, 12)
        logits = model(x + 0.2 * torch.randn_like(x), x + 0.2 * torch.randn_like(x))
        loss = F.cross_entropy(logits, torch.zeros(BATCH, dtype=torch.long))
        accuracy = (gather(logits).argmax(1) == 0).float().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f} accuracy {accuracy:.2f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.barrier()
    dist.destroy_process_group()
