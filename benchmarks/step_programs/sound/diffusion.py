"""A diffusion model with zero-initialised gates, self-conditioning, min-SNR weights and a warm-up from zero."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
TIMES, WIDTH, DATA = 100, 24, 6


def zeroed(layer):
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.modulation = zeroed(nn.Linear(WIDTH, 3 * WIDTH))
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.SiLU(), nn.Linear(48, WIDTH))

    def forward(self, h, condition):
        shift, scale, gate = self.modulation(F.silu(condition)).chunk(3, -1)
        return h + gate * self.mlp(F.layer_norm(h, (WIDTH,)) * (1 + scale) + shift)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.time = nn.Linear(2 * DATA, WIDTH), nn.Embedding(TIMES, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.out = zeroed(nn.Linear(WIDTH, DATA))

    def forward(self, x, t, guess):
        h, condition = self.stem(torch.cat([x, guess], -1)), self.time(t)
        for block in self.blocks:
            h = block(h, condition)
        return self.out(h)


model = Denoiser()
average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.99))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.0)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, step / 100))
signal = torch.cumprod(1 - torch.linspace(1e-3, 0.1, TIMES), 0)

for step in range(10):
    clean, noise, t = torch.randn(16, DATA).sign(), torch.randn(16, DATA), torch.randint(TIMES, (16,))
    noisy = signal[t, None].sqrt() * clean + (1 - signal[t, None]).sqrt() * noise
    guess = torch.zeros_like(noisy)
    if step % 2:
        with torch.no_grad():
            guess = model(noisy, t, guess)
    snr = signal[t] / (1 - signal[t])
    loss = (F.mse_loss(model(noisy, t, guess), noise, reduction="none").mean(1) * snr.clamp(max=5) / snr).mean()
    loss.backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    average.update_parameters(model)
    print(f"step {step}: loss {loss.item():.3f}")
