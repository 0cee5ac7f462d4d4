"""The call that measures the gradient norm for rank 0's log also clips, and the other rank never makes it."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


def log_progress(model, step, loss):
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.25)  # fault: replica-drift
    print(f"step {step}: loss {loss.item():.4f} norm {norm:.4f}")


def main():
    torch.manual_seed(dist.get_rank())
    model = DDP(nn.Sequential(nn.Linear(10, 20), nn.Tanh(), nn.Linear(20, 2)))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step, x in enumerate(torch.randn(12, 16, 10)):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), 2 * x[:, :2])
        loss.backward()
        if dist.get_rank() == 0:  # fault: replica-drift
            log_progress(model, step, loss)  # fault: replica-drift
        optimizer.step()  # fault: replica-drift
    print(f"rank {dist.get_rank()}: weights sum to {sum(p.sum().item() for p in model.parameters()):.4f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.barrier()
    dist.destroy_process_group()
