"""Adversarial training on examples found by projected gradient descent."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
EPSILON, STRIDE = 8 / 255, 3 / 255


def perturb(model, images, labels):
    model.eval()
    delta = torch.empty_like(images).uniform_(-EPSILON, EPSILON).requires_grad_()
    for _ in range(3):
        F.cross_entropy(model(images + delta), labels).backward()
        delta.data = (delta + STRIDE * delta.grad.sign()).clamp(-EPSILON, EPSILON)
        delta.data = (images + delta).clamp(0, 1) - images
        delta.grad.zero_()
    model.train()
    return images + delta.detach()


model = nn.Sequential(
    nn.Conv2d(3, 8, 3, bias=False),
    nn.BatchNorm2d(8),
    nn.ReLU(inplace=True),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Linear(72, 3),
)
optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=5e-4)
for step in range(6):
    images = torch.rand(12, 3, 8, 8)
    labels = images.mean((2, 3)).argmax(1)
    adversarial = perturb(model, images, labels)
    loss = 0.5 * F.cross_entropy(model(images), labels) + 0.5 * F.cross_entropy(model(adversarial), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
