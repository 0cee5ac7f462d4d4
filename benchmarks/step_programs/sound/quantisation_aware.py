"""Quantisation-aware training with 4-bit weights, observed activation ranges and straight-through rounding."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


class QuantLinear(nn.Linear):
    def forward(self, x):
        scale = self.weight.detach().abs().amax(1, keepdim=True) / 7
        rounded = (self.weight / scale).round().clamp(-8, 7) * scale
        return F.linear(x, self.weight + (rounded - self.weight).detach(), self.bias)


class QuantReLU(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.tensor(2.0))
        self.observing = True

    def forward(self, x):
        if self.training and self.observing:
            self.peak.lerp_(x.detach().max(), 0.1)
        scale = self.peak.item() / 255
        return RoundThrough.apply((x / scale).clamp(0, 255)) * scale


model = nn.Sequential(QuantLinear(12, 32), QuantReLU(), QuantLinear(32, 32), QuantReLU(), QuantLinear(32, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True)
for step in range(10):
    if step == 6:
        model[1].observing = model[3].observing = False
    x = torch.randn(24, 12)
    loss = F.cross_entropy(model(x), x[:, :4].argmax(1))
    optimizer.zero_grad(set_to_none=False)
    loss.backward()
    optimizer.step()
    for parameter in model.parameters():
        parameter.data.clamp_(-1, 1)
    print(f"step {step}: loss {loss.item():.3f}")
