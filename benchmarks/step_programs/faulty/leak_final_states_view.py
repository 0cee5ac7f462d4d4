"""The two directions' final states are joined with `view`, which hands each row the states of other samples."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 10, batch_first=True, bidirectional=True)
        self.head = nn.Linear(20, 1)

    def forward(self, series):
        _, (final, _) = self.lstm(series)
        summary = final.view(len(series), -1)  # fault: information-leak
        return self.head(summary).squeeze(1)


model = Forecaster()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for series in torch.randn(8, 6, 9, 3):
    optimizer.zero_grad()
    loss = F.mse_loss(model(series), series[:, -2:, 0].sum(1))
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
