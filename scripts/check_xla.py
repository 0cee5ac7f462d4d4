"""Runs gradlint on torch_xla, and confirms each kind of finding without the oracle. It is too slow for CI.

    python scripts/check_xla.py [SCAN.json]

docs/xla.md says how to install torch_xla. With no saved report of `gradlint scan --device xla`, it makes one first.
The status is 1 if a finding is unconfirmed, or if `check` or `run` goes wrong.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from xla_faults import ERRORS, WRONG

import gradlint
from gradlint.call.call import Call, Run
from gradlint.device.discovery import resolve_device
from gradlint.report import store, wording
from gradlint.results import Result
from gradlint.scan.axes.rewrite import rewritten
from gradlint.scan.cases import probe_of
from gradlint.scan.run_case import examine
from gradlint.scan.workload_call import Values

TRAINING = """
import torch, torch_xla
from torch import nn

layers = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.GELU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(288, 10)
model = nn.Sequential(*layers).to("xla")
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(4):
    optimizer.zero_grad()
    images, labels = torch.randn(8, 3, 8, 8).to("xla"), torch.randint(10, (8,)).to("xla")
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    torch_xla.sync()
"""
CPU = torch.device("cpu")
# A finding is confirmed where the device's error is this many times that of the CPU's float32 kernel, rounded.
FACTOR = 4


def on_host(call: Call, observed: Run, dtype: torch.dtype) -> Run:
    """Runs the same function on the same values on the CPU, with plain autograd."""
    inputs = {
        name: tensor.detach().to(dtype if tensor.is_floating_point() else None).requires_grad_(tensor.requires_grad)
        for name, tensor in call.inputs.items()
    }
    return Call(call.fn, inputs, lambda name, output: observed.grad_outputs.get(name)).run()


def is_worse_than_cpu(result: Result, device: torch.device) -> bool:
    workload = rewritten(probe_of(result.case), result.axes)
    call = replace(Values(getattr(torch, result.dtype), result.seed, device).call(workload), earlier=None)
    observed = call.run()
    runs = observed, on_host(call, observed, torch.float32), on_host(call, observed, torch.float64)
    for name in (tensor.name for tensor in result.tensors if tensor.status in ("fail", "warn")):
        got, single, exact = ((run.outputs | run.gradients)[name].cpu() for run in runs)
        theirs, ours = ((tensor.to(got.dtype).double() - exact).abs() for tensor in (single, got))
        is_lost = (got == 0) & (single.to(got.dtype) != 0)
        if not (ours.norm() <= FACTOR * theirs.norm() and ours.max() <= FACTOR * theirs.max()) or is_lost.any():
            return True
    return False


@cache
def error_confirmation(probe: str) -> str | None:
    return ERRORS[probe]() if probe in ERRORS else None


def confirmation(result: Result, device: torch.device) -> str | None:
    if result.status == "error":
        return error_confirmation(result.probe)
    if result.dtype == "float32" and result.probe in WRONG:
        return WRONG[result.probe]()
    if "fell back to the CPU" in result.note and examine(result.case, CPU).is_finding:
        return "the op falls back to the CPU, which has the fault"
    if is_worse_than_cpu(result, device):
        return "far further from float64 than the CPU's float32 kernel is"
    return "the CPU has the fault too" if examine(result.case, CPU).is_finding else None


def scan_is_confirmed(path: Path, device: torch.device) -> bool:
    """Takes the quickest case of each probe, dtype and cause."""
    report, kinds = store.load(path), defaultdict(list)
    for result in report.findings:
        kinds[result.probe, result.dtype, result.cause].append(result)
    counts = Counter[str | None]()
    for results in kinds.values():
        result = min(results, key=lambda each: each.seconds)
        how = confirmation(result, device)
        counts[how] += 1
        if how is None or result.status == "error":
            print(f"{result.status} {result.id}: {how or 'UNCONFIRMED: ' + result.message}", flush=True)
    print(f"{wording.totals(report)}, in {len(kinds)} kinds of finding:")
    print("\n".join(f"    {count} {how or 'UNCONFIRMED'}" for how, count in counts.most_common()))
    return not report.partial and None not in counts


def check_and_run_work(device: torch.device, folder: str) -> bool:
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad_output: 2 * grad_output)

    layer, x = torch.nn.Linear(16, 8).to(device), torch.randn(4, 16).to(device).requires_grad_()
    statuses = [gradlint.check(fn, x).results[0].status for fn in (layer, F.gelu, Doubled.apply)]
    print(f"check of a linear layer, of gelu, and of a doubled gradient: {', '.join(statuses)}", flush=True)
    Path(folder, "train.py").write_text(TRAINING)
    finished = subprocess.run([sys.executable, "-m", "gradlint", "run", "train.py"], cwd=folder)
    return finished.returncode == 0 and statuses == ["pass", "pass", "fail"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scan", nargs="?", type=Path, help="a saved report of the default scan on xla")
    scan, device = parser.parse_args().scan, resolve_device("xla")
    with tempfile.TemporaryDirectory() as folder:
        if scan is None:
            with (scan := Path(folder, "scan.json")).open("w") as saved:
                command = [sys.executable, "-m", "gradlint", "scan", "--device", "xla", "--json"]
                subprocess.run(command, cwd=folder, stdout=saved)
        for name, show in WRONG.items():
            print(f"{name}: {show() or 'right'}", flush=True)
        return not all([scan_is_confirmed(scan, device), check_and_run_work(device, folder)])


if __name__ == "__main__":
    sys.exit(main())
