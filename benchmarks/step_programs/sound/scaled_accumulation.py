"""Float16 training with accumulation, which clips scaled gradients at a threshold multiplied by the scale."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
ACCUMULATE, MAX_NORM = 3, 0.25

features = torch.randn(240, 16)
loader = DataLoader(TensorDataset(features, features[:, :4].argmax(1)), batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
# The scale starts high and grows fast, so some steps overflow and are skipped.
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=2)

for number, (x, y) in enumerate(loader, 1):
    with torch.autocast("cpu", torch.float16):
        loss = F.cross_entropy(model(x), y) / ACCUMULATE
    scaler.scale(loss).backward()
    if number % ACCUMULATE == 0:
        scale = scaler.get_scale()
        norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM * scale) / scale
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        print(f"batch {number}: scale {scale:.0f} norm {norm:.3f}")
