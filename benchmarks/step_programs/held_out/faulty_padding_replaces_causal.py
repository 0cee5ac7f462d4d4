"""Train a small decoder on padded text with fused attention."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 16)
        self.position = nn.Parameter(0.02 * torch.randn(10, 16))
        self.qkv = nn.Linear(16, 48, bias=False)
        self.out = nn.Linear(16, 30)

    def forward(self, ids, keep=None):
        x = self.embed(ids) + self.position
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mask = None if keep is None else keep[:, None, None, :]
        causal = mask is None  # fault: information-leak
        attend = F.scaled_dot_product_attention
        h = attend(q, k, v, mask, is_causal=causal)  # fault: information-leak
        return self.out(x + h.transpose(1, 2).flatten(2))


model = Decoder()
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

for step in range(8):
    ids = torch.randint(1, 30, (4, 11)) * (torch.arange(11) < torch.randint(7, 12, (4, 1)))
    inputs, targets = ids[:, :-1], ids[:, 1:]
    logits = model(inputs, inputs != 0)  # fault: information-leak
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=0)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
