"""More models for the audit's cost, each also ten times as large, in its weights or in its batch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = dict[str, Tensor]
Made = tuple[nn.Module, Batch]


class Classifier(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.net = nn.Sequential(*layers)

    def forward(self, inputs: Tensor, labels: Tensor) -> Batch:
        return {"loss": F.cross_entropy(self.net(inputs), labels)}


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()

        def block(given: int, made: int) -> list[nn.Module]:
            return [nn.Conv2d(given, made, 3, padding=1), nn.GroupNorm(4, made), nn.SiLU()]

        outer, inner, *rest = widths
        self.down, self.up = nn.Sequential(*block(outer, inner)), nn.Sequential(*block(2 * inner, outer))
        self.middle = UNet((inner, *rest)) if rest else nn.Sequential(*block(inner, inner))
        self.grow = nn.ConvTranspose2d(inner, inner, 2, 2)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.down(x)
        return self.up(torch.cat([skip, self.grow(self.middle(F.max_pool2d(skip, 2)))], 1))


def _mlp(width: int, rows: int) -> Made:
    layers = nn.Linear(20, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    return Classifier(*layers), {"inputs": torch.randn(rows, 20), "labels": torch.randint(10, (rows,))}


def _vit(rows: int) -> Made:
    from torchvision.models import VisionTransformer

    net = VisionTransformer(64, 8, num_layers=4, num_heads=3, hidden_dim=96, mlp_dim=384, num_classes=10)
    return Classifier(net), {"inputs": torch.randn(rows, 3, 64, 64), "labels": torch.randint(10, (rows,))}


def _unet(rows: int) -> Made:
    model = Classifier(nn.Conv2d(3, 16, 1), UNet((16, 32, 64)), nn.Conv2d(16, 4, 1))
    return model, {"inputs": torch.randn(rows, 3, 48, 48), "labels": torch.randint(4, (rows, 48, 48))}


def _vocabulary(words: int) -> Made:
    block = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = Classifier(nn.Embedding(words, 128), block, nn.Flatten(0, 1), nn.Linear(128, words))
    return model, {"inputs": torch.randint(words, (4, 64)), "labels": torch.randint(words, (256,))}


def _table(rows: int) -> Made:
    model = Classifier(nn.EmbeddingBag(rows, 32), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 2))
    return model, {"inputs": torch.randint(rows, (512, 20)), "labels": torch.randint(2, (512,))}


WIDE: dict[str, Callable[[], Made]] = {
    "mlp": partial(_mlp, 64, 32),
    "mlp_x10": partial(_mlp, 256, 320),
    "vit": partial(_vit, 4),
    "vit_x10": partial(_vit, 40),
    "unet": partial(_unet, 2),
    "unet_x10": partial(_unet, 20),
    "vocabulary": partial(_vocabulary, 5_000),
    "vocabulary_x10": partial(_vocabulary, 50_000),
    "table": partial(_table, 100_000),
    "table_x10": partial(_table, 1_000_000),
}
