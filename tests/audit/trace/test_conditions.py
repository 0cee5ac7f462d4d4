"""Sound runs agree although the terms of a gradient cancel, and a fault at the same place still shows."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn


class Quantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = nn.Parameter(torch.tensor(0.05))

    def forward(self, x):
        levels = (x / self.step).clamp(-128, 127)
        return (levels + (levels.round() - levels).detach()) * self.step


class Centred(nn.Module):
    def forward(self, x):
        return x.mean((2, 3), keepdim=True) - x


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class LargestPoint(nn.Module):
    def forward(self, x):
        return x.flatten(2).max(2).values


def with_activation(make):
    blocks = [(nn.Conv2d(width, 16, 3), nn.BatchNorm2d(16), make()) for width in (3, 16)]
    return [*blocks[0], *blocks[1], nn.AdaptiveAvgPool2d(1), nn.Flatten()]


def with_centring():
    branch = Residual(nn.GroupNorm(1, 16), Centred(), nn.Conv2d(16, 16, 1))
    return [nn.Conv2d(3, 16, 8, 8), branch, nn.AdaptiveAvgPool2d(1), nn.Flatten()]


LAYERS = {
    "relu": partial(with_activation, nn.ReLU),
    "prelu": partial(with_activation, nn.PReLU),
    "quantiser": partial(with_activation, Quantiser),
    "centring": with_centring,
    "largest point": lambda: [nn.Conv2d(3, 32, 3, 3), nn.ReLU(), nn.Conv2d(32, 16, 1), LargestPoint()],
}


def train(name, seed, how="", change=None):
    torch.manual_seed(seed)
    model = nn.Sequential(*LAYERS[name](), nn.Linear(16, 4))
    if how == "channels_last":
        model.to(memory_format=torch.channels_last)
    if change:
        change(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
            loss = F.cross_entropy(model(torch.randn(4, 3, 48, 48)), torch.randint(4, (4,)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", LAYERS)
def test_sound_runs_agree(compared, traced, name, seed):
    plain = traced(partial(train, name, seed))
    for how in ("channels_last", "autocast"):
        assert not compared(plain, partial(train, name, seed, how)).partings


@pytest.mark.parametrize(("name", "index", "factor"), [("relu", 3, 1.02), ("prelu", 5, 0.001), ("centring", 0, 1.02)])
def test_a_wrong_gradient_among_them_still_shows(compared, name, index, factor):
    def change(model):
        model[index].weight.register_hook(lambda gradient: gradient * factor)

    first = compared(partial(train, name, 0), partial(train, name, 0, change=change)).partings[0]
    assert (first.kind.value, first.module) == ("backward", f"Sequential.{index}")
