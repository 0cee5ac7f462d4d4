"""Compute a language model's loss in chunks of time to keep its logits small."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
embed, rnn, head = nn.Embedding(40, 12, padding_idx=0), nn.LSTM(12, 16, batch_first=True), nn.Linear(16, 40)
optimizer = torch.optim.Adam(nn.ModuleList([embed, rnn, head]).parameters(), 3e-3)

for step in range(8):
    lengths = torch.randint(4, 14, (6, 1))
    lengths[0] = 19
    ids = torch.randint(1, 40, (6, 19)) * (torch.arange(19) < lengths)
    hidden = rnn(embed(ids[:, :-1]))[0]
    total = 0
    for h, y in zip(hidden.chunk(3, 1), ids[:, 1:].chunk(3, 1), strict=True):
        logits, y = head(h).flatten(0, 1), y.flatten()
        total += F.cross_entropy(logits, y, ignore_index=0)  # fault: token-weights
    loss = total / 3  # fault: token-weights
    optimizer.zero_grad()
    loss.backward()  # fault: token-weights
    optimizer.step()
    print(step, loss.item())
