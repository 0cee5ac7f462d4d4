"""Expert parallelism, where each rank owns one expert and only the shared layers' gradients are averaged."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class Exchange(torch.autograd.Function):
    """Send the i-th slice to rank i; the gradient goes back the same way."""

    @staticmethod
    def forward(ctx, x):
        x = x.contiguous()
        received = torch.empty_like(x)
        dist.all_to_all_single(received, x)
        return received

    @staticmethod
    def backward(ctx, grad):
        return Exchange.apply(grad)


class Model(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.stem, self.router, self.head = nn.Linear(10, 16), nn.Linear(16, experts), nn.Linear(16, 3)
        self.expert = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, x):
        h = self.stem(x).relu()
        gate, choice = self.router(h).softmax(1).max(1)
        slots = F.one_hot(choice, self.router.out_features).T[:, :, None]
        answers = Exchange.apply(self.expert(Exchange.apply(slots * h)))
        return self.head(h + gate[:, None] * (slots * answers).sum(0))


def main():
    world = dist.get_world_size()
    # Every expert starts as a copy of one dense layer, as in sparse upcycling.
    torch.manual_seed(0)
    model = Model(world)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    torch.manual_seed(1 + dist.get_rank())
    for step in range(8):
        x = torch.randn(12, 10)
        loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
        loss.backward()
        for name, parameter in model.named_parameters():
            if not name.startswith("expert."):
                dist.all_reduce(parameter.grad)
            parameter.grad /= world
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.barrier()
    dist.destroy_process_group()
