"""A convolutional language model pads on both sides, so each position sees the token that it must predict."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
VOCAB, WIDTH = 20, 16


class GatedConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(WIDTH, 2 * WIDTH, 3, padding=1)  # fault: information-leak

    def forward(self, h):
        mixed = self.conv(h.transpose(1, 2))  # fault: information-leak
        return h + F.glu(mixed, 1).transpose(1, 2)


def windows(corpus, count, length):
    starts = torch.randint(len(corpus) - length - 1, (count, 1))
    index = starts + torch.arange(length)
    return corpus[index], corpus[index + 1]


model = nn.Sequential(nn.Embedding(VOCAB, WIDTH), GatedConvolution(), GatedConvolution(), nn.Linear(WIDTH, VOCAB))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
corpus = torch.randint(VOCAB, (2000,))
for _ in range(8):
    inputs, targets = windows(corpus, 6, 12)
    loss = F.cross_entropy(model(inputs).reshape(-1, VOCAB), targets.reshape(-1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
