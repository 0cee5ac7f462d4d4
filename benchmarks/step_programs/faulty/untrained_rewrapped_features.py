"""Pooled features are copied into a new tensor, which cuts the encoder off from the loss."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class SentenceClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30, 12)
        self.encoder = nn.GRU(12, 16, batch_first=True)
        self.classifier = nn.Linear(16, 2)

    def forward(self, ids):
        states, _ = self.encoder(self.embedding(ids))
        pooled = torch.tensor(states.mean(1), dtype=torch.float32, requires_grad=True)  # fault: untrained-weights
        return self.classifier(pooled)


def fit(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9)
    for ids in batches:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(ids), ids[:, 0] % 2)
        loss.backward()
        optimizer.step()
    return loss.item()


print(f"loss {fit(SentenceClassifier(), torch.randint(30, (10, 8, 6))):.4f}")
