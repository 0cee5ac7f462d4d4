"""Semi-supervised node classification, where each row of the output depends on its neighbours' rows."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
NODES, CLASSES = 36, 3


class MessagePassing(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.own, self.neighbours = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs, bias=False)

    def forward(self, x, edges):
        source, target = edges
        total = torch.zeros_like(x).index_add_(0, target, x[source])
        degree = target.bincount(minlength=len(x)).clamp(min=1)
        return self.own(x) + self.neighbours(total / degree[:, None])


class GraphSAGE(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = MessagePassing(8, 16), MessagePassing(16, CLASSES)

    def forward(self, x, edges):
        x = F.dropout(self.first(x, edges).relu(), 0.3, self.training)
        return self.second(x, edges).log_softmax(1)


labels = torch.arange(NODES) % CLASSES
features = torch.randn(CLASSES, 8)[labels] + torch.randn(NODES, 8)
edges = (torch.rand(NODES, NODES) < torch.where(labels[:, None] == labels, 0.3, 0.03)).nonzero().T
known = torch.arange(NODES) < 15

model = GraphSAGE()
optimizer = torch.optim.Adam(model.parameters(), 1e-2, weight_decay=5e-4)
for epoch in range(8):
    model.train()
    optimizer.zero_grad()
    F.nll_loss(model(features, edges)[known], labels[known]).backward()
    optimizer.step()
    model.eval()
    accuracy = (model(features, edges).argmax(1) == labels)[~known].float().mean()
    print(f"epoch {epoch}: accuracy {accuracy:.2f}")
