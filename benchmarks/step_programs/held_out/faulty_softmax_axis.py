"""Forecast a series from a recurrent network's states, pooled by attention over time."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(3, 12, batch_first=True)
        self.score = nn.Linear(12, 1, bias=False)
        self.head = nn.Linear(12, 1)

    def forward(self, x):
        states, _ = self.rnn(x)
        weights = F.softmax(self.score(states), dim=0)  # fault: information-leak
        return self.head((weights * states).sum(1))


model = Forecaster()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)

for step in range(8):
    series = 0.3 * torch.randn(6, 11, 3).cumsum(1)
    forecast = model(series[:, :-1])  # fault: information-leak
    loss = F.mse_loss(forecast, series[:, -1, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
