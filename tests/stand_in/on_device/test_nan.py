"""A NaN on the device is explained, and looking for one does not make the host wait on every step."""

import torch
from torch import nn

import gradlint
from gradlint.audit.nan.monitor import ACCELERATOR_LAG
from tests.stand_in.on_device.common import DEVICE, drawn


def test_bad_data_is_named_with_one_wait_in_many_steps():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    batch = drawn(6, 8).to(DEVICE)
    spoiled = batch.clone()
    spoiled[4] = torch.nan

    def train(batches):
        for x in batches:
            model(x).square().sum(1).sqrt().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    with gradlint.watch(save=False) as watcher:
        train([batch] * 70)
        with torch.standin.counted() as counts:
            train([batch] * 3 * ACCELERATOR_LAG)
        train([spoiled, batch, batch])
    assert counts.syncs == 3
    [finding] = watcher.report.findings
    assert finding.params["step"] == 71 + 3 * ACCELERATOR_LAG and "NaN in sample 4" in finding.message
