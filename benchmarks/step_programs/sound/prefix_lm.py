"""A prefix language model that reads its prompt both ways and is scored only on the continuation."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
VOCAB, WIDTH, LENGTH = 20, 16, 12


class PrefixLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.1, batch_first=True) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.2)

    def forward(self, ids, prefix):
        position = torch.arange(ids.shape[1])
        visible = (position <= position[:, None]) | (position < prefix[:, None, None])
        h = self.tokens(ids) + self.positions(position)
        for block in self.blocks:
            h = block(h, src_mask=~visible.repeat_interleave(2, 0))
        return self.head(h)


def micro_batch(shortest):
    ids, prefix = torch.randint(VOCAB, (3, LENGTH)), torch.randint(shortest, shortest + 3, (3,))
    labels = ids.masked_fill(torch.arange(LENGTH) < prefix[:, None], -100)
    return ids, prefix, labels[:, 1:]


model = PrefixLM()
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
for step in range(5):
    batches = [micro_batch(8), micro_batch(2)]
    scored = sum((labels != -100).sum().item() for _, _, labels in batches)
    total = 0.0
    for ids, prefix, labels in batches:
        logits = model(ids, prefix)[:, :-1]
        # Each micro-batch's mean is weighted by its share of the scored tokens.
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten()) * (labels != -100).sum() / scored
        loss.backward()
        total += loss.item()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {total:.3f}")
