"""Soft actor-critic with twin critics, Polyak-averaged targets and a learned temperature."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal

torch.manual_seed(0)
STATE, ACTION, BATCH = 4, 2, 32


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(STATE, 32), nn.ReLU(), nn.Linear(32, 2 * ACTION))

    def forward(self, state):
        mean, log_std = self.net(state).chunk(2, -1)
        normal = Normal(mean, log_std.clamp(-5, 2).exp())
        raw = normal.rsample()
        action = raw.tanh()
        return action, (normal.log_prob(raw) - torch.log(1 - action**2 + 1e-6)).sum(-1)


class Critics(nn.Module):
    def __init__(self):
        super().__init__()
        self.twins = nn.ModuleList(
            nn.Sequential(nn.Linear(STATE + ACTION, 32), nn.ReLU(), nn.Linear(32, 1)) for _ in range(2)
        )

    def forward(self, state, action):
        return [twin(torch.cat([state, action], -1)).squeeze(-1) for twin in self.twins]


actor, critics = Actor(), Critics()
targets = copy.deepcopy(critics)
log_alpha = torch.zeros(1, requires_grad=True)
opt_actor = torch.optim.Adam(actor.parameters(), 1e-3)
opt_critics = torch.optim.Adam(critics.parameters(), 1e-3)
opt_alpha = torch.optim.Adam([log_alpha], 1e-3)

for step in range(4):
    state, action = torch.randn(BATCH, STATE), torch.rand(BATCH, ACTION) * 2 - 1
    following = 0.9 * state + 0.1 * action.repeat(1, 2)
    reward = -following.square().mean(-1)
    alpha = log_alpha.exp().item()

    with torch.no_grad():
        next_action, next_log_prob = actor(following)
        backup = reward + 0.99 * (torch.min(*targets(following, next_action)) - alpha * next_log_prob)
    critic_loss = sum(F.mse_loss(q, backup) for q in critics(state, action))
    opt_critics.zero_grad()
    critic_loss.backward()
    opt_critics.step()

    proposed, log_prob = actor(state)
    actor_loss = (alpha * log_prob - torch.min(*critics(state, proposed))).mean()
    opt_actor.zero_grad()
    actor_loss.backward()
    opt_actor.step()

    alpha_loss = -(log_alpha * (log_prob.detach() - ACTION)).mean()
    opt_alpha.zero_grad()
    alpha_loss.backward()
    opt_alpha.step()

    for source, target in zip(critics.parameters(), targets.parameters(), strict=True):
        target.data.copy_(0.005 * source.data + 0.995 * target.data)
    print(f"step {step}: critic {critic_loss.item():.3f} actor {actor_loss.item():.3f} alpha {alpha:.4f}")
