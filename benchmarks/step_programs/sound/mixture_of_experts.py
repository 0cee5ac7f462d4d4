"""A language model with top-1 routing, a capacity limit, a balancing loss and more experts than it can keep busy."""

import math

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
VOCAB, WIDTH, EXPERTS = 12, 16, 16


class Switch(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH)) for _ in range(EXPERTS)
        )

    def forward(self, x):
        tokens = x.reshape(-1, WIDTH)
        probabilities = self.router(tokens).softmax(-1)
        gate, choice = probabilities.max(-1)
        capacity = math.ceil(2 * len(tokens) / EXPERTS)
        output = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows = (choice == number).nonzero().squeeze(1)[:capacity]
            if len(rows):
                output.index_add_(0, rows, gate[rows, None] * expert(tokens[rows]))
        load = F.one_hot(choice, EXPERTS).float().mean(0)
        return output.view_as(x), EXPERTS * (load * probabilities.mean(0)).sum()


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.mixer = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.switch = Switch()
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids):
        h, _ = self.mixer(self.embedding(ids))
        routed, balance = self.switch(h)
        return self.head(h + routed), balance


model = LanguageModel()
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
for step in range(8):
    ids = torch.randint(VOCAB, (4, 9))
    logits, balance = model(ids[:, :-1])
    loss = F.cross_entropy(logits.transpose(1, 2), ids[:, 1:]) + 0.01 * balance
    loss.backward()
    idle = sum(expert[0].weight.grad is None for expert in model.switch.experts)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}, {idle} idle experts")
