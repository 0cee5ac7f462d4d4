"""The Dice term of a segmentation loss is computed in NumPy, so it has no gradient."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def dice(probabilities, masks):
    p, m = probabilities.detach().cpu().numpy(), masks.cpu().numpy()  # fault: constant-loss-term
    return torch.tensor(2 * np.sum(p * m) / (np.sum(p) + np.sum(m) + 1))  # fault: constant-loss-term


class DiceBCELoss(nn.Module):
    def forward(self, logits, masks):
        overlap = dice(logits.sigmoid(), masks)
        return F.binary_cross_entropy_with_logits(logits, masks) + (1 - overlap)  # fault: constant-loss-term


model = nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 1, 1))
criterion = DiceBCELoss()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for images in torch.randn(8, 4, 1, 8, 8):
    optimizer.zero_grad()
    loss = criterion(model(images), (images > 0.8).float())
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
