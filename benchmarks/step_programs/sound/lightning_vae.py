"""A VAE under Lightning, with accumulation, clipping, validation and a KL weight that starts at zero."""

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class VAE(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 24), nn.SiLU(), nn.Linear(24, 8))
        self.decoder = nn.Sequential(nn.Linear(4, 24), nn.SiLU(), nn.Linear(24, 16))

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, 1)
        z = mean + torch.randn_like(mean) * (0.5 * log_variance).exp()
        return self.decoder(z), 0.5 * (mean**2 + log_variance.exp() - 1 - log_variance).sum(1).mean()

    def training_step(self, batch, index):
        logits, kl = self(batch)
        error = F.binary_cross_entropy_with_logits(logits, batch, reduction="sum") / len(batch)
        self.log_dict({"error": error, "kl": kl}, logger=False)
        return error + min(1.0, self.global_step / 4) * kl

    def validation_step(self, batch, index):
        self.log("validation", F.binary_cross_entropy_with_logits(self(batch)[0], batch), logger=False)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


lightning.seed_everything(0)
data = (torch.rand(80, 16) < torch.rand(16)).float()
trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=2,
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(VAE(), DataLoader(data[:64], batch_size=8, shuffle=True), DataLoader(data[64:], batch_size=8))
print(f"validation loss {trainer.callback_metrics['validation']:.3f}")
