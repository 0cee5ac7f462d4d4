import pytest
import torch
from torch import nn

import gradlint
from benchmarks import audit_faults


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        self.pool, self.drop = nn.MaxPool2d(2), nn.Dropout(0.25)
        self.mix, self.gate, self.ln = nn.Linear(9, 16), nn.SiLU(inplace=True), nn.LayerNorm(16)
        self.head = nn.Linear(16, 5)

    def forward(self, images):
        x = self.drop(self.pool(self.act(self.norm(self.conv(images))))).flatten(2)
        x = self.ln(self.gate(self.mix(x)))  # the activation changes a view
        x = x + nn.functional.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None])[:, 0]
        return self.head(x.mean(1))


@pytest.fixture
def net():
    return Net


@pytest.fixture
def train():
    def train(model, steps=2, optimizer=None, autocast=False):
        optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-2)
        for _ in range(steps):
            images, labels = torch.randn(4, 3, 8, 8), torch.randint(5, (4,))
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = nn.functional.cross_entropy(model(images.to(next(model.parameters()).dtype)), labels)
            loss.backward()
            optimizer.step()
        return model

    return train


@pytest.fixture
def audit():
    def audit(program, **settings):
        with gradlint.watch(save=False, **settings) as watcher:
            program()
        troubles = [result.message for result in watcher.report.results if "gradlint itself" in result.message]
        assert not troubles
        return watcher.report

    return audit


@pytest.fixture
def planted():
    return audit_faults.planted
