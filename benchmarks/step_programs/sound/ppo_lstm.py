"""PPO with a recurrent policy, time-major rollouts and advantages normalised over each minibatch."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

torch.manual_seed(0)
HORIZON, ENVS, HIDDEN = 6, 8, 16


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(3, HIDDEN)
        self.lstm = nn.LSTM(HIDDEN, HIDDEN)
        self.actor, self.critic = nn.Linear(HIDDEN, 3), nn.Linear(HIDDEN, 1)

    def forward(self, observations, state, starts):
        """Take observations flattened from (time, environment), and return outputs in the same order."""
        envs = state[0].shape[1]
        inputs = self.encoder(observations).tanh().reshape(-1, envs, HIDDEN)
        outputs = []
        for x, start in zip(inputs, starts.reshape(-1, envs), strict=True):
            keep = (1 - start).view(1, -1, 1)
            output, state = self.lstm(x[None], (keep * state[0], keep * state[1]))
            outputs.append(output)
        h = torch.cat(outputs).flatten(0, 1)
        return self.actor(h), self.critic(h).squeeze(1), state


agent = Agent()
optimizer = torch.optim.Adam(agent.parameters(), 3e-3, eps=1e-5)
state = (torch.zeros(1, ENVS, HIDDEN), torch.zeros(1, ENVS, HIDDEN))
observation, start = torch.randn(ENVS, 3), torch.ones(ENVS)

for update in range(2):
    initial, rollout = state, []
    with torch.no_grad():
        for _ in range(HORIZON):
            logits, value, state = agent(observation, state, start)
            policy = Categorical(logits=logits)
            action = policy.sample()
            reward = (action == observation.argmax(1)).float()
            rollout.append((observation, start, action, policy.log_prob(action), value, reward))
            observation, start = torch.randn(ENVS, 3), (torch.rand(ENVS) < 0.15).float()
        observations, starts, actions, old_log_probs, values, rewards = map(torch.stack, zip(*rollout, strict=True))
        advantages, running = torch.zeros_like(rewards), 0
        next_value, alive = agent(observation, state, start)[1], 1 - start
        for t in reversed(range(HORIZON)):
            delta = rewards[t] + 0.99 * next_value * alive - values[t]
            advantages[t] = running = delta + 0.99 * 0.95 * alive * running
            next_value, alive = values[t], 1 - starts[t]
        returns = advantages + values

    for _ in range(2):
        for envs in torch.randperm(ENVS).chunk(2):
            logits, value, _ = agent(
                observations[:, envs].flatten(0, 1), tuple(s[:, envs] for s in initial), starts[:, envs].flatten()
            )
            policy = Categorical(logits=logits)
            ratio = (policy.log_prob(actions[:, envs].flatten()) - old_log_probs[:, envs].flatten()).exp()
            advantage = advantages[:, envs].flatten()
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            policy_loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            loss = policy_loss + 0.5 * F.mse_loss(value, returns[:, envs].flatten()) - 0.01 * policy.entropy().mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
    print(f"update {update}: reward {rewards.mean():.3f}")
