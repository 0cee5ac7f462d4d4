"""Classify padded bags of vectors by attention pooling."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(6, 12)
        self.score = nn.Linear(12, 1, bias=False)
        self.head = nn.Linear(12, 2)

    def forward(self, x, padding):
        h = self.encode(x).tanh()
        weights = self.score(h).squeeze(-1).softmax(1)  # fault: saved-state
        weights.data.masked_fill_(padding, 0)  # fault: saved-state
        return self.head((weights[..., None] * h).sum(1))


model = Pooling()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)

for step in range(8):
    x = torch.randn(8, 9, 6)
    padding = torch.arange(9) >= torch.randint(2, 9, (8, 1))
    loss = F.cross_entropy(model(x, padding), (x[:, 0, 0] > 0).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
