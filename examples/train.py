"""Trains a small language model with gradient accumulation, and makes a mistake that is common there.

    gradlint run examples/train.py

Each micro-batch's loss is a mean over its own tokens, so those of short texts count for more than those of long ones.
"""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, LENGTH, MICRO_BATCHES = 500, 64, 4

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(VOCABULARY, 64), nn.GELU(), nn.Linear(64, VOCABULARY))
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(5):
    for _ in range(MICRO_BATCHES):
        tokens = torch.randint(VOCABULARY, (2, LENGTH + 1))
        is_padding = torch.arange(LENGTH) >= torch.randint(4, LENGTH, (2, 1))
        labels = tokens[:, 1:].masked_fill(is_padding, -100)
        loss = F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), labels)
        (loss / MICRO_BATCHES).backward()
    optimizer.step()
    optimizer.zero_grad()
