"""Trains two small models for a few steps, for check_machine.py to audit. It needs only torch and this checkout.

A U-Net runs in float32, and a transformer layer with a large vocabulary runs under bfloat16 autocast.

    PYTHONPATH=. python scripts/sample_training.py DEVICE
"""

import sys
from contextlib import nullcontext

import torch

from benchmarks.audit_wide import WIDE
from gradlint.device.discovery import resolve_device
from gradlint.device.runtime import supported_dtype, synchronize

device = resolve_device(sys.argv[1])
torch.manual_seed(0)
(unet, images), (transformer, text) = WIDE["unet"](), WIDE["vocabulary"]()
models = torch.nn.ModuleList([unet, transformer]).to(device)
images, text = ({name: tensor.to(device) for name, tensor in batch.items()} for batch in (images, text))
optimizer = torch.optim.AdamW(models.parameters(), lr=1e-3)
has_autocast = torch.amp.is_autocast_available(device.type) and supported_dtype(device, "bfloat16")

for _ in range(6):
    optimizer.zero_grad()
    loss = unet(**images)["loss"]
    with torch.autocast(device.type, torch.bfloat16) if has_autocast else nullcontext():
        loss = loss + transformer(**text)["loss"]
    loss.backward()
    optimizer.step()
    synchronize(device)
