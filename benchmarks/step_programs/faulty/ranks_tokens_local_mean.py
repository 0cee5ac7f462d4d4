"""Each rank takes the mean over its own tokens, and DDP averages those means although the counts differ."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

VOCAB, PAD = 24, 0


def token_loss(logits, targets):
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")  # fault: token-weights
    return losses[targets.flatten() != PAD].mean()  # fault: token-weights


def main():
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = DDP(nn.Sequential(nn.Embedding(VOCAB, 16), nn.GELU(), nn.Linear(16, VOCAB)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(8):
        # The corpus is sorted by length and split in order, so rank 0 has the short texts.
        lengths = torch.randint(3, 6, (4, 1)) + 15 * rank
        ids = torch.randint(1, VOCAB, (4, 20)).masked_fill(torch.arange(20) >= lengths, PAD)
        loss = token_loss(model(ids[:, :-1]), ids[:, 1:])  # fault: token-weights
        optimizer.zero_grad()
        loss.backward()  # fault: token-weights
        optimizer.step()
    print(f"rank {rank}: loss {loss.item():.4f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.barrier()
    dist.destroy_process_group()
