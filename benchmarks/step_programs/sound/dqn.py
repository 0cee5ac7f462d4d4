"""Double DQN with a target network and prioritised replay, on a walk towards the origin."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
MOVES = torch.tensor([[0.3, 0.0], [-0.3, 0.0], [0.0, 0.3], [0.0, -0.3]])
CAPACITY, GAMMA = 96, 0.95


class DuelingQ(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 32), nn.ReLU())
        self.value, self.advantage = nn.Linear(32, 1), nn.Linear(32, len(MOVES))

    def forward(self, state):
        h = self.body(state)
        advantage = self.advantage(h)
        return self.value(h) + advantage - advantage.mean(-1, keepdim=True)


policy, target = DuelingQ(), DuelingQ()
target.load_state_dict(policy.state_dict())
optimizer = torch.optim.RMSprop(policy.parameters(), 1e-3)

replay, state = [], torch.randn(2)
for _ in range(CAPACITY):
    action = torch.randint(len(MOVES), ()).item() if torch.rand(()) < 0.7 else policy(state).argmax().item()
    following = state + MOVES[action]
    done = (following.norm() < 0.3) | (following.norm() > 3)
    replay.append((state, torch.tensor(action), -following.norm(), following, done))
    state = torch.randn(2) if done else following
columns = [torch.stack(column) for column in zip(*replay, strict=True)]
priority = torch.ones(CAPACITY)

for step in range(10):
    chance = priority / priority.sum()
    index = torch.multinomial(chance, 24, replacement=True)
    states, actions, rewards, followings, dones = (column[index] for column in columns)
    weights = (CAPACITY * chance[index]) ** -0.4
    q = policy(states).gather(1, actions[:, None]).squeeze(1)
    best = policy(followings).argmax(1, keepdim=True)
    expected = rewards + GAMMA * ~dones * target(followings).gather(1, best).squeeze(1).detach()
    loss = (F.smooth_l1_loss(q, expected, reduction="none") * weights / weights.max()).mean()
    optimizer.zero_grad()
    loss.backward()
    for parameter in policy.parameters():
        parameter.grad.data.clamp_(-1, 1)
    optimizer.step()
    priority[index] = (q - expected).detach().abs() ** 0.6 + 1e-3
    if step % 4 == 3:
        target.load_state_dict(policy.state_dict())
    print(f"step {step}: loss {loss.item():.3f}")
