"""Train a text classifier's encoder and head over fixed word vectors, saving memory by checkpointing."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding.from_pretrained(torch.randn(50, 16))
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.head = nn.Linear(16, 2)

    def forward(self, ids):
        h = self.words(ids)
        h = checkpoint(self.encoder, h, use_reentrant=True)  # fault: untrained-weights
        return self.head(h.mean(1))


model = Classifier()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)

for step in range(10):
    ids = torch.randint(50, (8, 7))
    loss = F.cross_entropy(model(ids), ids[:, 0] % 2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
