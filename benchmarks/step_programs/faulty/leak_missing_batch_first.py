"""An encoder layer is built without `batch_first`, so it attends across the samples of a batch."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30, 16)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1)  # fault: information-leak
        self.head = nn.Linear(16, 2)

    def forward(self, ids):
        h = self.embedding(ids)
        h = self.encoder(h)  # fault: information-leak
        return self.head(h.mean(1))


model = Classifier()
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
for ids in torch.randint(30, (8, 6, 10)):
    loss = F.cross_entropy(model(ids), (ids < 3).any(1).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
