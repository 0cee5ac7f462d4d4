"""A tagger averages the mean losses of length buckets before one backward pass, which favours short sentences."""

import torch
from torch import nn

torch.manual_seed(0)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30, 12)
        self.lstm = nn.LSTM(12, 12, batch_first=True, bidirectional=True)
        self.head = nn.Linear(24, 5)
        self.criterion = nn.NLLLoss()

    def forward(self, words, tags):
        scores = self.head(self.lstm(self.embedding(words))[0]).log_softmax(-1)
        return self.criterion(scores.transpose(1, 2), tags)  # fault: token-weights


model = Tagger()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(6):
    buckets = [torch.randint(30, (4, length)) for length in (2, 6, 20)]
    loss = torch.stack([model(words, words % 5) for words in buckets]).mean()  # fault: token-weights
    optimizer.zero_grad()
    loss.backward()  # fault: token-weights
    optimizer.step()
print(f"loss {loss.item():.4f}")
