"""Audits models at real sizes: coverage, memory, and three faults planted in each kind of call.

python -m benchmarks.audit_large [--models llama resnet50] [--device D] [--no-faults]

llama is one block of Llama-3.2-1B with its head, at 2,048 tokens under bfloat16 autocast. resnet50 has a batch of 32.
Each faulty run gives every kind of call one of the faults or none, and the kinds take turns from run to run.
"""

from __future__ import annotations

import argparse
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import psutil
import torch
import torch.nn.functional as F

import gradlint
from benchmarks.audit_spoiling import FAULTS, Fault, Spoiling
from gradlint.audit.settings import Settings
from gradlint.report import wording
from gradlint.report.display import Report

MOST_STEPS = 40
# Takes the faults to plant, and makes one training step.
Step = Callable[[dict[str, Fault]], None]


def llama(device: str) -> tuple[torch.nn.Module, Callable[[], torch.Tensor]]:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    model = LlamaForCausalLM(config).to(device)

    def loss() -> torch.Tensor:
        tokens = torch.randint(config.vocab_size, (1, 2048), device=device)
        with torch.autocast(torch.device(device).type, torch.bfloat16):
            return model(tokens, labels=tokens, use_cache=False).loss

    return model, loss


def resnet50(device: str) -> tuple[torch.nn.Module, Callable[[], torch.Tensor]]:
    import torchvision

    model = torchvision.models.resnet50().to(device)

    def loss() -> torch.Tensor:
        images, labels = torch.randn(32, 3, 224, 224, device=device), torch.randint(1000, (32,), device=device)
        return F.cross_entropy(model(images), labels)

    return model, loss


MODELS = {"llama": llama, "resnet50": resnet50}


def stepper(name: str, device: str) -> Step:
    torch.manual_seed(0)
    model, loss = MODELS[name](device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)

    def step(faults: dict[str, Fault]) -> None:
        optimizer.zero_grad()
        with Spoiling(faults) if faults else nullcontext():
            value = loss()
        value.backward()
        optimizer.step()

    return step


@contextmanager
def peak_memory() -> Iterator[list[int]]:
    """Yields a list that holds the largest resident size so far, in MiB."""
    peak, done, process = [0], threading.Event(), psutil.Process()

    def sample() -> None:
        while not done.wait(0.02):
            peak[0] = max(peak[0], process.memory_info().rss >> 20)

    threading.Thread(target=sample, daemon=True).start()
    yield peak
    done.set()


def audited(step: Step, faults: dict[str, Fault], budget: float) -> tuple[Report, list[float]]:
    """Trains until the first round is over. Returns the report, and the processor time of each step."""
    times: list[float] = []
    with gradlint.watch(save=False, budget=budget) as watcher:
        while len(times) < MOST_STEPS and (
            not times or watcher.queue.has_retries or watcher.queue.jobs or watcher.context.rules.has_work
        ):
            started = time.process_time()
            step(faults)
            times.append(time.process_time() - started)
    return watcher.report, times


def sound(name: str, step: Step) -> tuple[Report, bool]:
    step({})
    with peak_memory() as plain_peak:
        started = time.process_time()
        step({})
        plain = time.process_time() - started
    with peak_memory() as peak:
        report, times = audited(step, {}, Settings.budget)
    added = peak[0] - plain_peak[0]
    print(f"{name}: {'. '.join(wording.coverage(report.coverage))}. {len(report.findings)} findings.")
    print(
        f"    steps of {', '.join(f'{t / plain:.1f}' for t in times)} plain ones of {plain:.1f} s; {added:,} MiB added"
    )
    for result in report.results:
        if result.is_finding or result.unjudged:
            print(f"    {result.status} {result.id}: {result.message}")
    return report, report.ok and not report.findings and added <= Settings.memory


def faulty(step: Step, kinds: list[str]) -> bool:
    turns, pinned, strays = [*FAULTS, None], 0, 0
    for run in range(len(turns)):
        plan = {kind: fault for place, kind in enumerate(kinds) if (fault := turns[(place + run) % len(turns)])}
        report, _ = audited(step, {kind: FAULTS[fault] for kind, fault in plan.items()}, 1e6)
        failed = {result.op for result in report.results if result.status == "fail"}
        pinned += len(failed & plan.keys())
        for kind in plan.keys() - failed:
            print(f"    MISSED {plan[kind]} in {kind}")
        for finding in (finding for finding in report.findings if finding.op not in plan):
            strays += 1
            print(f"    STRAY {finding.id}: {finding.message}")
    print(f"    {pinned} of {len(FAULTS) * len(kinds)} faults pinned, {strays} stray findings, in {', '.join(kinds)}")
    return pinned == len(FAULTS) * len(kinds) and not strays


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-faults", action="store_true")
    given, met = parser.parse_args(), []
    for name in given.models:
        step = stepper(name, given.device)
        report, fine = sound(name, step)
        kinds = sorted({r.op for r in report.results if r.op and r.gradients and not r.op.endswith(".step")})
        met += [fine, given.no_faults or faulty(step, kinds)]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
