"""Train a click model with sparse tables and dense layers under separate optimizers and one scaler."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Clicks(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(500, 8, sparse=True, max_norm=2.0)
        self.history = nn.EmbeddingBag(500, 8, sparse=True)
        self.top = nn.Sequential(nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, item, history, offsets):
        a, b = self.items(item), self.history(history, offsets)
        return self.top(torch.cat([a, b, a * b], 1)).squeeze(1)


model = Clicks()
sparse = torch.optim.SparseAdam([model.items.weight, model.history.weight], 1e-2)
dense = torch.optim.Adam(model.top.parameters(), 1e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=1024)

for step in range(6):
    item, counts = torch.randint(500, (24,)), torch.randint(1, 6, (24,))
    history = torch.randint(500, (int(counts.sum()),))
    model.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        logits = model(item, history, counts.cumsum(0) - counts)
        loss = F.binary_cross_entropy_with_logits(logits, (item % 4 == 0).float(), pos_weight=torch.tensor(3.0))
    scaler.scale(loss).backward()
    scaler.unscale_(dense)
    nn.utils.clip_grad_norm_(model.top.parameters(), 1.0)
    scaler.step(dense)
    scaler.step(sparse)
    scaler.update()
    print(step, loss.item())
