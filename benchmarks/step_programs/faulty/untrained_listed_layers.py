"""The hidden layers sit in a plain list, so `parameters()` leaves them out and no optimizer moves them."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class MLP(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.stem, self.head = nn.Linear(8, width), nn.Linear(width, 3)
        self.hidden = [nn.Linear(width, width) for _ in range(depth)]  # fault: untrained-weights

    def forward(self, x):
        h = self.stem(x)
        for layer in self.hidden:
            h = h + layer(h.relu())  # fault: untrained-weights
        return self.head(h)


model = MLP(16, 2)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)  # fault: untrained-weights
for _ in range(10):
    x = torch.randn(24, 8)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
