"""A small bfloat16 language model with hot tokens, on stock torch and under `gradlint.patch()`, beside float32.

    python examples/hot_tokens.py [--steps 150] [--batch 16384] [--seed 0]

All three start from the same weights and see the same batches. The optimizer works on float32 copies of the
weights, as in mixed-precision training, so the two bfloat16 runs differ only in their kernels.
"""

import argparse
import copy
from contextlib import nullcontext

import torch
from torch import Tensor, nn

import gradlint

VOCABULARY, WIDTH = 64, 32
RUNS = {
    "float32": (torch.float32, nullcontext),
    "bf16 stock": (torch.bfloat16, nullcontext),
    "bf16 patched": (torch.bfloat16, lambda: gradlint.patch("embedding", "layer_norm")),
}


def batch(size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Tokens with Zipf frequencies, the commonest a fifth of them all. Three times in four the next is 7t + 1."""
    tokens = torch.multinomial(1 / torch.arange(1.0, VOCABULARY + 1), size, True, generator=generator)
    noise = torch.randint(VOCABULARY, (size,), generator=generator)
    return tokens, torch.where(torch.rand(size, generator=generator) < 0.75, (7 * tokens + 1) % VOCABULARY, noise)


def backward(model: nn.Module, run: str, tokens: Tensor, targets: Tensor) -> float:
    """Gives the float32 model the gradients that this run's dtype and kernels compute."""
    dtype, kernels = RUNS[run]
    model.zero_grad()
    working = copy.deepcopy(model).to(dtype)
    with kernels():
        loss = nn.functional.cross_entropy(working(tokens).float(), targets)
        loss.backward()
    for master, parameter in zip(model.parameters(), working.parameters(), strict=True):
        master.grad = parameter.grad.float()
    return loss.item()


def print_row(label: object, cells: list[str]) -> None:
    print(f"{label!s:18}" + "".join(f"{cell:>14}" for cell in cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--batch", type=int, default=16384)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    generator = torch.manual_seed(options.seed)
    start = nn.Sequential()
    start.embedding, start.norm = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH)
    start.head = nn.Linear(WIDTH, VOCABULARY)
    models = {run: copy.deepcopy(start) for run in RUNS}
    optimizers = {run: torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9) for run, model in models.items()}

    first = batch(options.batch, generator)
    for run, model in models.items():
        backward(model, run, *first)
    print("Error of the first gradients, against float32")
    print_row("", list(RUNS)[1:])
    for name, exact in models["float32"].named_parameters():
        grads = [models[run].get_parameter(name).grad for run in list(RUNS)[1:]]
        print_row(name, [f"{(grad - exact.grad).norm() / exact.grad.norm():.1%}" for grad in grads])

    print("\nLoss")
    print_row("step", list(RUNS))
    for step in range(options.steps + 1):
        data = batch(options.batch, generator)
        losses = [backward(model, run, *data) for run, model in models.items()]
        for optimizer in optimizers.values():
            optimizer.step()
        if step % max(options.steps // 10, 1) == 0:
            print_row(step, [f"{loss:.4f}" for loss in losses])


if __name__ == "__main__":
    main()
