"""A VQ-VAE with a straight-through estimator, codebook and commitment losses, and restarts of dead codes."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Quantiser(nn.Module):
    def __init__(self, codes, width):
        super().__init__()
        self.codebook = nn.Embedding(codes, width)
        self.codebook.weight.data.uniform_(-0.3, 0.3)
        self.register_buffer("uses", torch.zeros(codes))

    def forward(self, z):
        z = z.permute(0, 2, 3, 1).contiguous()
        flat = z.view(-1, z.shape[-1])
        index = torch.cdist(flat, self.codebook.weight).argmin(1)
        self.uses += index.bincount(minlength=len(self.uses))
        self.recent = flat.detach()
        quantised = self.codebook(index).view_as(z)
        loss = F.mse_loss(quantised, z.detach()) + 0.25 * F.mse_loss(z, quantised.detach())
        return (z + (quantised - z).detach()).permute(0, 3, 1, 2), loss

    def restart_dead_codes(self):
        dead = self.uses == 0
        self.codebook.weight.data[dead] = self.recent[torch.randint(len(self.recent), (int(dead.sum()),))]
        self.uses.zero_()


class VQVAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(1, 8, 4, 2, 1), nn.ReLU(), nn.Conv2d(8, 4, 1))
        self.quantiser = Quantiser(32, 4)
        self.decoder = nn.Sequential(nn.Conv2d(4, 8, 1), nn.ReLU(), nn.ConvTranspose2d(8, 1, 4, 2, 1))

    def forward(self, images):
        z, loss = self.quantiser(self.encoder(images))
        return self.decoder(z), loss


model = VQVAE()
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
for step in range(8):
    images = torch.randn(6, 1, 8, 8)
    optimizer.zero_grad()
    reconstruction, vq_loss = model(images)
    loss = F.mse_loss(reconstruction, images) / images.var().item() + vq_loss
    loss.backward()
    optimizer.step()
    if step % 3 == 2:
        model.quantiser.restart_dead_codes()
    print(f"step {step}: loss {loss.item():.3f}")
