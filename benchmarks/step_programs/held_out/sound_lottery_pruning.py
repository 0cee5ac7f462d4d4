"""Prune a slimmed network by magnitude in rounds, rewinding the survivors each time."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(288, 4)
)
layers = [model[0], model[4]]
initial = [layer.weight.detach().clone() for layer in layers]

for cycle in range(3):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for _ in range(4):
        x, y = torch.randn(16, 1, 8, 8), torch.randint(4, (16,))
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        model[1].weight.grad.data.add_(1e-3 * torch.sign(model[1].weight.data))
        optimizer.step()
    prune.global_unstructured([(layer, "weight") for layer in layers], pruning_method=prune.L1Unstructured, amount=0.4)
    if cycle < 2:
        for layer, weight in zip(layers, initial, strict=True):
            layer.weight_orig.data.copy_(weight)
    print(cycle, loss.item())

for layer in layers:
    prune.remove(layer, "weight")
