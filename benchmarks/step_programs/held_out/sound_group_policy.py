"""Tune a language model on group-relative rewards, normalised by all completion tokens of a step."""

import copy

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
policy = GPT2LMHeadModel(
    GPT2Config(vocab_size=32, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=0)
).eval()
reference = copy.deepcopy(policy)
optimizer = torch.optim.AdamW(policy.parameters(), 1e-3)


def log_probs(model, ids):
    logits = model(ids).logits[:, 2:-1]
    return logits.log_softmax(-1).gather(-1, ids[:, 3:, None]).squeeze(-1)


for step in range(6):
    ids = torch.randint(4, 32, (2, 3)).repeat_interleave(4, 0)
    with torch.no_grad():
        for _ in range(8):
            ids = torch.cat([ids, torch.multinomial(policy(ids).logits[:, -1].softmax(-1), 1)], 1)
        anchor = log_probs(reference, ids)
    stops = (ids[:, 3:] < 4).long()
    mask = (stops.cumsum(1) - stops == 0).float()
    reward = ((ids[:, 3:] % 2) * mask).sum(1).view(2, 4)
    advantage = ((reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-4)).view(-1, 1)
    for rows in torch.arange(8).chunk(2):
        logp = log_probs(policy, ids[rows])
        gap = anchor[rows] - logp
        per_token = -torch.exp(logp - logp.detach()) * advantage[rows] + 0.04 * (gap.exp() - gap - 1)
        ((per_token * mask[rows]).sum() / mask.sum()).backward()
    nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(step, reward.mean().item())
