"""Only the backbone is wrapped in DDP, so each rank trains its own copy of the head."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(10, 20), nn.GELU())
        self.head = nn.Linear(20, 3)  # fault: replica-drift

    def forward(self, x):
        return self.head(self.backbone(x))  # fault: replica-drift


def main():
    torch.manual_seed(0)
    model = Classifier()
    model.backbone = DDP(model.backbone)  # fault: replica-drift
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    data = torch.randn(12, dist.get_world_size(), 16, 10)
    for x in data[:, dist.get_rank()]:
        optimizer.zero_grad()
        F.cross_entropy(model(x), x[:, :3].argmax(1)).backward()  # fault: replica-drift
        optimizer.step()  # fault: replica-drift
    print(f"rank {dist.get_rank()}: weights sum to {sum(p.sum().item() for p in model.parameters()):.4f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.barrier()
    dist.destroy_process_group()
