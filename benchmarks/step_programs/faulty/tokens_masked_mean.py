"""Each micro-batch divides its masked log-likelihood by its own token count, however few tokens it has."""

import torch
from torch import nn

torch.manual_seed(0)
VOCAB, LENGTH = 24, 16


def negative_log_likelihood(logits, targets, mask):
    picked = logits.log_softmax(-1).gather(-1, targets[..., None]).squeeze(-1)
    return -(picked * mask).sum() / mask.sum()  # fault: token-weights


def micro_batch(longest):
    lengths = torch.randint(longest - 1, longest + 1, (3, 1))
    return torch.randint(VOCAB, (3, LENGTH + 1)), (torch.arange(LENGTH) < lengths).float()


model = nn.Sequential(nn.Embedding(VOCAB, 16), nn.Tanh(), nn.Linear(16, VOCAB))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for _ in range(6):
    batches = [micro_batch(longest) for longest in (3, 16, 7)]
    for ids, mask in batches:
        loss = negative_log_likelihood(model(ids[:, :-1]), ids[:, 1:], mask)  # fault: token-weights
        (loss / len(batches)).backward()  # fault: token-weights
    optimizer.step()
    optimizer.zero_grad()
print(f"loss {loss.item():.4f}")
