"""Alternate weight steps on training data with architecture steps on validation data."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Supernet(nn.Module):
    def __init__(self):
        super().__init__()
        self.edges = nn.ModuleList(
            nn.ModuleList(
                [nn.Identity(), nn.Sequential(nn.Linear(8, 8), nn.ReLU()), nn.Sequential(nn.Linear(8, 8), nn.Tanh())]
            )
            for _ in range(2)
        )
        self.head = nn.Linear(8, 3)
        self.alpha = nn.Parameter(1e-3 * torch.randn(2, 3))

    def forward(self, x):
        for edge, mix in zip(self.edges, self.alpha.softmax(-1), strict=True):
            x = sum(w * op(x) for w, op in zip(mix, edge, strict=True))
        return self.head(x)


model = Supernet()
weights = [p for name, p in model.named_parameters() if name != "alpha"]
optimizer = torch.optim.SGD(weights, 0.05, momentum=0.9, weight_decay=3e-4)
architect = torch.optim.Adam([model.alpha], 3e-3, betas=(0.5, 0.999))

for step in range(6):
    train, valid = torch.randn(2, 16, 8)
    architect.zero_grad()
    F.cross_entropy(model(valid), valid[:, :3].argmax(1)).backward()
    architect.step()
    optimizer.zero_grad()
    loss = F.cross_entropy(model(train), train[:, :3].argmax(1))
    loss.backward()
    nn.utils.clip_grad_norm_(weights, 5)
    optimizer.step()
    print(step, loss.item(), model.alpha.argmax(1).tolist())
