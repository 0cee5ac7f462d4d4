"""A forked run loads the live optimizer's state without copying it, so both optimizers update the same moments."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Member:
    def __init__(self, model):
        self.model = model
        self.optimizer = torch.optim.Adam(model.parameters(), 1e-2)

    def fork(self):
        child = Member(copy.deepcopy(self.model))
        child.optimizer.load_state_dict(self.optimizer.state_dict())  # fault: saved-state
        child.optimizer.param_groups[0]["lr"] *= 2
        return child

    def step(self):
        x = torch.randn(16, 10)
        loss = F.cross_entropy(self.model(x), x[:, :3].argmax(1))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()  # fault: saved-state
        return loss.item()


population = [Member(nn.Sequential(nn.Linear(10, 20), nn.ReLU(), nn.Linear(20, 3)))]
for generation in range(7):
    if generation == 2:
        population.append(population[0].fork())  # fault: saved-state
    print(*(f"loss {member.step():.4f}" for member in population))
