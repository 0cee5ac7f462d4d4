"""Train a retriever on a large contrastive batch by caching the gradients of its embeddings."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
encoder = nn.Sequential(nn.EmbeddingBag(60, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 8))
log_scale = nn.Parameter(torch.tensor(2.0))
optimizer = torch.optim.AdamW([*encoder.parameters(), log_scale], 3e-3)

for step in range(8):
    passages = torch.randint(60, (12, 8))
    chunks = [*passages[:, :3].split(5), *passages.split(5)]
    with torch.no_grad():
        cached = [encoder(chunk) for chunk in chunks]
    for vectors in cached:
        vectors.requires_grad_()
    queries, keys = F.normalize(torch.cat(cached), dim=1).chunk(2)
    loss = F.cross_entropy(log_scale.exp() * queries @ keys.T, torch.arange(12))
    optimizer.zero_grad()
    loss.backward()
    for chunk, vectors in zip(chunks, cached, strict=True):
        torch.dot(encoder(chunk).flatten(), vectors.grad.flatten()).backward()
    optimizer.step()
    print(step, loss.item())
