"""The script of run.json. It has a fault in one of torch's ops, one in a Function, and a call that cannot be judged."""

import queue

import torch


class Wrong(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: 2 * grad)


class TakesAQueue(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, jobs: x.clone())
    backward = staticmethod(lambda ctx, grad: (grad, None))


torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(4, 8)).bfloat16()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    optimizer.zero_grad()
    output = TakesAQueue.apply(Wrong.apply(model(torch.zeros(4096, dtype=torch.int64))), queue.Queue())
    output.backward(torch.ones_like(output))
    optimizer.step()
