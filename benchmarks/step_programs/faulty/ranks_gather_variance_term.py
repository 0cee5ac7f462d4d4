"""VICReg's variance is taken over a gathered batch in which only the local rows carry a gradient."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class VICRegLoss(nn.Module):
    def whole_batch(self, z):
        rank = dist.get_rank()
        parts = [torch.zeros_like(z) for _ in range(dist.get_world_size())]
        with torch.no_grad():
            dist.all_gather(parts, z)  # fault: gather-backward
        return torch.vstack([*parts[:rank], z, *parts[rank + 1 :]])  # fault: gather-backward

    def forward(self, first, second):
        spread = self.whole_batch(first).std(0)  # fault: gather-backward
        return F.mse_loss(first, second) + F.relu(1 - spread).mean()


def main():
    torch.manual_seed(dist.get_rank())
    model = DDP(nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 6)))
    criterion = VICRegLoss()
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for x in torch.randn(6, 8, 12):
        views = x.repeat(2, 1) + 0.3 * torch.randn(16, 12)
        loss = criterion(*model(views).chunk(2))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"rank {dist.get_rank()}: loss {loss.item():.4f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.barrier()
    dist.destroy_process_group()
