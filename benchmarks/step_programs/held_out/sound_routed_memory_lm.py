"""Train a time-first language model with segment memory and bias-balanced routed experts."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 16)
        self.attention = nn.MultiheadAttention(16, 2)
        self.router = nn.Linear(16, 6, bias=False)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16)) for _ in range(6))
        self.balance = nn.Parameter(torch.zeros(6), requires_grad=False)
        self.norm = nn.LayerNorm(16)
        self.out = nn.Linear(16, 30, bias=False)
        self.out.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.2)

    def forward(self, ids, memory):
        x = self.embed(ids)
        context = torch.cat([memory, x])
        future = torch.ones(len(x), len(context), dtype=torch.bool).triu(len(memory) + 1)
        h = (x + self.attention(x, context, context, attn_mask=future)[0]).flatten(0, 1)
        scores = self.router(h).sigmoid()
        picked = (scores + self.balance).topk(2).indices
        gates = scores.gather(1, picked)
        gates = gates / gates.sum(1, keepdim=True)
        mixed = torch.zeros_like(h)
        for number, expert in enumerate(self.experts):
            rows, slot = torch.where(picked == number)
            if len(rows):
                mixed.index_add_(0, rows, expert(h[rows]) * gates[rows, slot, None])
        return self.out(self.norm(h + mixed)).view(*ids.shape, -1), x.detach(), picked


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
text, memory = torch.randint(30, (65, 4)), torch.zeros(0, 4, 16)

for start in range(0, 64, 8):
    logits, memory, picked = model(text[start : start + 8], memory)
    loss = F.cross_entropy(logits.flatten(0, 1), text[start + 1 : start + 9].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    load = picked.flatten().bincount(minlength=6).float()
    model.balance.data += 0.01 * (load.mean() - load).sign()
    print(start, loss.item())
