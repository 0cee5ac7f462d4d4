"""Only the encoder's gradients are cleared, so the head's pile up from step to step."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Learner:
    def __init__(self):
        self.encoder = nn.Sequential(nn.Linear(10, 20), nn.GELU())
        self.head = nn.Linear(20, 2)
        self.optimizer = torch.optim.AdamW([*self.encoder.parameters(), *self.head.parameters()], 5e-3)

    def step(self, x, y):
        self.encoder.zero_grad()  # fault: gradient-accumulation
        loss = F.l1_loss(self.head(self.encoder(x)), y)
        loss.backward()  # fault: gradient-accumulation
        nn.utils.clip_grad_norm_(self.encoder.parameters(), 1.0)
        self.optimizer.step()  # fault: gradient-accumulation
        return loss.item()


learner = Learner()
losses = [learner.step(x, x[:, :2].abs()) for x in torch.randn(10, 16, 10)]
print(f"loss {losses[-1]:.4f}")
