"""Measures how well `gradlint diff` finds where two runs part, on public architectures.

    python -m benchmarks.parting [--held-out] [--python OTHER/bin/python] [MODEL ...]

Each model trains for two steps in setups that should agree, and then with one fault planted in a module that is drawn
at random. A faulty run also has other threads, another memory format and another attention kernel than the run that it
is compared with. `--python` adds that interpreter's torch as a setup. It needs gradlint and the `bench` extra.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import gradlint
from benchmarks.audit_spoiling import FAULTS, Fault
from benchmarks.parting_models import HELD_OUT, TUNING
from gradlint.report.parting.search import compare_runs
from gradlint.report.trace.records import unpacked

RECIPES = TUNING | HELD_OUT
STAND_IN = {"STAND_IN": "h100", "PYTHONPATH": str(Path(__file__).parents[1] / "tests" / "stand_in")}
OTHER_KERNELS = "threads+channels_last+math_attention"
SOUND_PAIRS = [
    ("", "threads"),
    ("", "channels_last"),
    ("", OTHER_KERNELS),
    ("", "bfloat16"),
    ("", "autocast"),
    ("", "compiled"),
    ("autocast", f"autocast+{OTHER_KERNELS}"),
    ("autocast", "autocast+compiled"),
]
# Rounding in bfloat16 is itself over 2%, so the faults planted there are coarser.
COARSE_FAULTS: dict[str, Fault] = {
    "half zeroed": lambda tensor: tensor[..., ::2].zero_(),
    "scale 1.5": lambda tensor: tensor.mul_(1.5),
}


@dataclass
class Planted:
    module: str
    # This is "forward", "backward" for the gradient of its input, or "weight" for that of its weight.
    part: str
    fault: str

    def _spoiled(self, tensor: Tensor) -> Tensor:
        spoiled = tensor.detach().clone()
        (FAULTS | COARSE_FAULTS)[self.fault](spoiled)
        return spoiled

    def plant(self, model: nn.Module) -> None:
        module = model.get_submodule(self.module)
        forward = module.forward

        def wrong_forward(*args, **kwargs):
            output = forward(*args, **kwargs)
            return output + (self._spoiled(output) - output.detach())

        def wrong_backward(input, *args, **kwargs):
            input = input.clone()
            input.register_hook(self._spoiled)
            return forward(input, *args, **kwargs)

        if self.part == "weight":
            module.weight.register_hook(self._spoiled)
        else:
            module.forward = wrong_forward if self.part == "forward" else wrong_backward


def record(name: str, setup: str, weights: Path, planted: Planted | None = None) -> str:
    """Trains a model from saved weights, and returns its packed trace."""
    options = setup.split("+")
    torch.set_num_threads(2 if "threads" in options else 1)
    model, loss_of = RECIPES[name]()
    model.load_state_dict(torch.load(weights, weights_only=True))
    dtype = torch.bfloat16 if "bfloat16" in options else torch.float32
    layout = torch.channels_last if "channels_last" in options else torch.contiguous_format
    device = "standin" if "standin" in options else "cpu"
    model.to(device, dtype).to(memory_format=layout)
    if hasattr(model, "tie_weights"):  # A move to an out-of-tree device unties them.
        model.tie_weights()
    if planted:
        planted.plant(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    if "compiled" in options:
        torch.compiler.reset()
        model = torch.compile(model)

    def placed(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype).contiguous(memory_format=layout) if tensor.dim() == 4 else tensor.to(device)

    attention = sdpa_kernel(SDPBackend.MATH) if "math_attention" in options else contextlib.nullcontext()
    # With so little memory the audit judges next to nothing, which saves time. The trace does not depend on that.
    with gradlint.watch(save=False, memory=1) as watcher, attention:
        for step in range(2):
            torch.manual_seed(step)
            with torch.autocast(device, torch.bfloat16, enabled="autocast" in options):
                loss = loss_of(placed, model)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return watcher.report.trace


def record_elsewhere(python: str, variables: dict[str, str], name: str, setup: str, weights: Path) -> str:
    command = [python, "-m", "benchmarks.parting", name, "--record", setup, str(weights)]
    return subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.PIPE, text=True).stdout


def targets(model: nn.Module, loss_of) -> dict[str, list[str]]:
    """Returns, for each part, the modules in which a fault can be planted."""
    found: dict[str, list[str]] = {"forward": [], "backward": [], "weight": []}

    def note(name: str, module: nn.Module, args, output) -> None:
        if not (isinstance(output, Tensor) and output.requires_grad and output.squeeze().dim() > 1):
            return
        found["forward"].append(name)
        # A module that only hands its input on has no backward.
        is_in_place = getattr(module, "inplace", False)
        if args and isinstance(args[0], Tensor) and args[0].requires_grad and (output is not args[0] or is_in_place):
            found["backward"].append(name)
        if isinstance(getattr(module, "weight", None), nn.Parameter) and id(module.weight) not in tied:
            found["weight"].append(name)

    uses = Counter(id(param) for _, param in model.named_parameters(remove_duplicate=False))
    tied = {key for key, count in uses.items() if count > 1}
    for name, module in model.named_modules():
        if name:
            module.register_forward_hook(lambda *given, name=name: note(name, *given))
    loss_of(lambda tensor: tensor, model)
    return found


def has_effect(name: str, weights: Path, planted: Planted) -> bool:
    """Returns whether a fault changes a weight's gradient beyond rounding. One in a last, unlabelled token does not."""
    gradients = []
    for is_planted in (False, True):
        model, loss_of = RECIPES[name]()
        model.load_state_dict(torch.load(weights, weights_only=True))
        if is_planted:
            planted.plant(model)
        torch.manual_seed(0)
        loss_of(lambda tensor: tensor, model).backward()
        gradients.append([param.grad for param in model.parameters() if param.grad is not None])
    return any((faulty - sound).norm() > 1e-5 * sound.norm() for sound, faulty in zip(*gradients, strict=True))


def first_parting(old: str, new: str):
    return next(iter(compare_runs(unpacked(old), unpacked(new), should_repeat=False).partings), None)


def sound_pairs(name: str, weights: Path, traces: dict[str, str], python: str | None, totals: Counter) -> None:
    elsewhere = {"standin": (sys.executable, STAND_IN)} | ({"other torch": (python, {})} if python else {})
    for setups in [*SOUND_PAIRS, *(("", setup) for setup in elsewhere)]:
        for setup in setups:
            if setup in elsewhere:
                traces[setup] = record_elsewhere(*elsewhere[setup], name, setup, weights)
            elif setup not in traces:
                traces[setup] = record(name, setup, weights)
        parting = first_parting(*(traces[setup] for setup in setups))
        totals["sound pairs", "differ" if parting else "agree"] += 1
        if parting:
            print(f"{name}, {' against '.join(s or 'float32' for s in setups)}: step {parting.step}: {parting.message}")


def planted_faults(name: str, weights: Path, traces: dict[str, str], totals: Counter) -> None:
    model, loss_of = RECIPES[name]()
    modules, drawn = targets(model, loss_of), random.Random(name)
    for precision, faults in (("", FAULTS), ("autocast", COARSE_FAULTS)):
        old = traces.get(precision) or record(name, precision, weights)
        for part, fault in ((part, fault) for part in modules for fault in faults):
            candidates = (Planted(module, part, fault) for module in drawn.sample(modules[part], len(modules[part])))
            if not (planted := next((each for each in candidates if has_effect(name, weights, each)), None)):
                continue
            parting = first_parting(old, record(name, f"{precision}+{OTHER_KERNELS}", weights, planted))
            expected = f"{type(model).__name__}.{planted.module}", "forward" if part == "forward" else "backward"
            outcome = (
                "missed" if not parting else "pinned" if (parting.module, parting.kind) == expected else "misplaced"
            )
            totals[f"faults in {precision or 'float32'}", outcome] += 1
            if outcome != "pinned":
                print(f"{name}, {precision or 'float32'}, {planted}: {outcome}. {parting.message if parting else ''}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--python")
    parser.add_argument("--only", choices=["sound", "faults"])
    parser.add_argument("--record", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.record:
        print(record(arguments.models[0], arguments.record[0], Path(arguments.record[1])))
        return
    totals: Counter = Counter()
    for name in arguments.models or (HELD_OUT if arguments.held_out else TUNING):
        with tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            torch.save(RECIPES[name]()[0].state_dict(), weights := Path(folder, "weights.pt"))
            traces: dict[str, str] = {}
            if arguments.only != "faults":
                sound_pairs(name, weights, traces, arguments.python, totals)
            if arguments.only != "sound":
                planted_faults(name, weights, traces, totals)
    for (what, outcome), count in sorted(totals.items()):
        print(f"{what}: {count} {outcome}")


if __name__ == "__main__":
    main()
