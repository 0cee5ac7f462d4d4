"""Measures the oracle's false alarms and misses on PyTorch's own samples, beside `gradcheck` and `assert_close`.

Each sample runs as it is, then with its first gradient scaled, then with one element of that gradient zeroed. A zeroed
element under 1e-4 of the largest counts as `tiny`. Planted faults alternate between those that float64 shares (a wrong
formula) and those that it does not (a wrong kernel). Each alarm of `check` on a sample as it is goes to `confirmed`,
which uses no part of gradlint.

The oracle may be tuned on the set `tuning` alone. Publish only `held-out` and `modules`.

    python -m benchmarks.calibration SET [--samples N] [--ops NAME,..] [--no-peers] [--log FILE]
"""

import argparse
import itertools
import json
import random
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import gradlint
from benchmarks.calibration_samples import SETS, members, samples

SCALES = {torch.float32: 1.001, torch.float16: 1.05, torch.bfloat16: 1.05}
ALARMS = ("fail", "warn")
UNCONFIRMED = "NOT CONFIRMED"
LARGEST_JACOBIAN = 10**7


@dataclass(frozen=True)
class Fault:
    kind: str
    in_float64: bool
    scale: float = 1.0
    element: int | None = None


class Planted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, fault):
        ctx.fault = fault
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, gradient):
        fault = ctx.fault
        if gradient.dtype == torch.float64 and not fault.in_float64:
            return gradient, None
        wrong = gradient.to_dense().contiguous() * fault.scale
        if fault.element is not None:
            wrong.view(-1)[fault.element] = 0
        return wrong, None


def with_fault(fn, fault):
    return lambda first, *rest: fn(Planted.apply(first, fault), *rest)


def gradients(fn, tensors, grad_outputs):
    torch.manual_seed(0)
    pairs = zip(fn(*tensors), grad_outputs, strict=True)
    live = [(output, given.to(output.dtype)) for output, given in pairs if output.requires_grad]
    found = torch.autograd.grad([o for o, _ in live], tensors, [g for _, g in live], allow_unused=True)
    return [torch.zeros_like(t) if g is None else g.to_dense() for t, g in zip(tensors, found, strict=True)]


def cast(tensors, dtype=torch.float64):
    return [tensor.detach().to(dtype).requires_grad_() for tensor in tensors]


def by_check(fn, tensors, grad_outputs):
    torch.manual_seed(0)
    result = gradlint.check(fn, *tensors, grad_output=grad_outputs).results[0]
    return result.status, f"{result.cause}: {result.message}"


def jacobian_fits(tensors, grad_outputs):
    return sum(map(torch.numel, tensors)) * sum(map(torch.numel, grad_outputs)) <= LARGEST_JACOBIAN


def by_gradcheck(fn, tensors, grad_outputs):
    if not jacobian_fits(tensors, grad_outputs):  # which it builds after any mismatch
        return "skip", ""
    passed = torch.autograd.gradcheck(fn, cast(tensors), fast_mode=True, raise_exception=False)
    return "pass" if passed else "fail", ""


def by_assert_close(fn, tensors, grad_outputs):
    got, expected = gradients(fn, tensors, grad_outputs), gradients(fn, cast(tensors), grad_outputs)
    try:
        torch.testing.assert_close(got, [e.to(g.dtype) for g, e in zip(got, expected, strict=True)], equal_nan=True)
    except AssertionError:
        return "fail", ""
    return "pass", ""


TOOLS = {"check": by_check, "gradcheck": by_gradcheck, "assert_close": by_assert_close}


def disagrees_where_smooth(fn, tensors, grad_outputs):
    """Whether some element's differences from the left and the right agree with each other, and not with autograd."""
    wide, step = cast(tensors), 1e-7

    def loss():
        torch.manual_seed(0)
        return sum(float((output * given).sum()) for output, given in zip(fn(*wide), grad_outputs, strict=True))

    middle = loss()
    for tensor, gradient in zip(wide, gradients(fn, wide, grad_outputs), strict=True):
        for index in itertools.islice(itertools.product(*map(range, tensor.shape)), 2000):
            value, slopes = float(tensor.data[index]), []
            for change in (step, -step):
                tensor.data[index] = value + change
                slopes.append((loss() - middle) / change)
            tensor.data[index] = value
            if abs(slopes[0] - float(gradient[index])) > 100 * abs(slopes[0] - slopes[1]) + 1e-5 * (1 + abs(middle)):
                return True
    return False


def confirmed(fn, tensors, grad_outputs):
    """Says how an alarm shows without gradlint."""
    got, exact = gradients(fn, tensors, grad_outputs), gradients(fn, cast(tensors), grad_outputs)
    got, exact = (*got, *fn(*tensors)), (*exact, *fn(*cast(tensors)))
    if any((~g.isfinite() & e.to(g.dtype).isfinite()).any() for g, e in zip(got, exact, strict=True)):
        return "NaN or Inf where the float64 result fits the dtype"
    if tensors[0].dtype != torch.float32:
        single = cast(tensors, torch.float32)
        for half, rounded, true in zip(got, (*gradients(fn, single, grad_outputs), *fn(*single)), exact, strict=True):
            errors = [(tensor.to(half.dtype) - true).nan_to_num(0, 0, 0) for tensor in (half, rounded)]
            if true.numel() and any(errors[0].norm(p) > 4 * errors[1].norm(p) for p in (2, torch.inf)):
                return "over 4 times the error of the float32 kernel, rounded"
    if disagrees_where_smooth(fn, tensors, grad_outputs):
        return "one-sided differences agree with each other, and not with autograd"
    return UNCONFIRMED


def faults_for(sample, grad_outputs, chance):
    """Returns the faults that make the first gradient worse. To scale or zero pure roundoff would be no fault."""
    first = gradients(sample.fn, sample.tensors, grad_outputs)[0].flatten()
    try:
        exact = gradients(sample.fn, cast(sample.tensors), grad_outputs)[0].flatten()
    except RuntimeError:
        exact = first
    is_live = first.isfinite() & (first != 0)
    # Random draws may differ in float64, so only a value that is far smaller there counts as roundoff.
    is_live &= (exact.abs() > 1e-6 * first.abs().double()) | exact.isnan()
    scale, in_float64 = SCALES[sample.dtype], sample.number % 2 == 0
    if not is_live.any() or torch.equal((first * scale)[is_live], first[is_live]):
        return []
    element = chance.choice(is_live.nonzero().flatten().tolist())
    kind = "zeroed" if first[element].abs() >= 1e-4 * float(first[is_live].abs().max()) else "tiny"
    return [Fault("scaled", in_float64, scale), Fault(kind, not in_float64, element=element)]


def entries_of(sample, tools):
    """Returns each tool's verdict on the sample, and on its faults unless `check` finds a real one in it already."""
    chance = random.Random(f"{sample.name}/{sample.dtype}/{sample.number}")
    generator = torch.Generator().manual_seed(chance.getrandbits(32))
    try:
        grad_outputs = tuple(torch.randn(o.shape, generator=generator).to(o.dtype) for o in sample.fn(*sample.tensors))
        faults = faults_for(sample, grad_outputs, chance)
    except Exception:  # torch itself does not differentiate this sample
        return []
    entries = []
    for fault in (None, *faults):
        call = (with_fault(sample.fn, fault) if fault else sample.fn, sample.tensors, grad_outputs)
        for tool in tools:
            try:
                status, detail = TOOLS[tool](*call)
            except Exception as error:
                status, detail = "skip", f"raised {error!r}"[:200]
            entry = {"tool": tool, "op": sample.name, "dtype": str(sample.dtype), "sample": sample.number}
            entry |= {"kind": fault.kind if fault else "sound", "in_float64": bool(fault and fault.in_float64)}
            entry |= {"shapes": [list(t.shape) for t in sample.tensors], "status": status, "detail": detail}
            if tool == "check" and not fault and status in ALARMS:
                entry["confirmed"] = confirmed(*call)
            entries.append(entry)
        if any("confirmed" in entry for entry in entries):
            break
    return entries


def measure(name, set_name, most_samples, tools):
    return [entry for sample in samples(set_name, name, most_samples) for entry in entries_of(sample, tools)]


def summarise(entries, tools):
    print(f"{len({entry['op'] for entry in entries})} ops or modules, torch {torch.__version__}")
    print(f"{'tool':13}{'run':8}{'dtype':16}{'samples':>8}{'fail':>7}{'warn':>6}{'skip':>6}{'pass':>7}{'flagged':>9}")
    counts, alarms = defaultdict(Counter), defaultdict(Counter)
    for entry in entries:
        kinds = ["sound"] if entry["kind"] == "sound" else [entry["kind"], "planted"]
        for kind, dtype in itertools.product(kinds, (entry["dtype"], "all")):
            counts[entry["tool"], kind, dtype][entry["status"]] += 1
        if "confirmed" in entry:
            alarms[entry["confirmed"]][entry["op"]] += 1
    for key in itertools.product(tools, ("sound", "scaled", "zeroed", "tiny", "planted"), (*map(str, SCALES), "all")):
        count = counts[key]
        flagged = (count["fail"] + count["warn"]) / max(count.total(), 1)
        figures = f"{count.total():8}{count['fail']:7}{count['warn']:6}{count['skip']:6}{count['pass']:7}{flagged:9.2%}"
        print("{:13}{:8}{:16}".format(*key) + figures)
    for how, names in alarms.items():
        print(f"{names.total()} alarms, {how}: {', '.join(f'{name} ({count})' for name, count in names.items())}")


def prepare_process():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=SETS)
    parser.add_argument("--samples", type=int, default=40, help="at most this many for each op and dtype")
    parser.add_argument("--ops", type=lambda text: text.split(","))
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--log", type=Path, help="write each alarm, miss and skip of check here, as JSON lines")
    options = parser.parse_args()
    tools = ["check"] if options.no_peers else list(TOOLS)
    work = partial(measure, set_name=options.set, most_samples=options.samples, tools=tools)
    with ProcessPoolExecutor(initializer=prepare_process) as pool:
        entries = list(itertools.chain.from_iterable(pool.map(work, options.ops or members(options.set))))
    if options.log:
        expected = [e["status"] in (("pass",) if e["kind"] == "sound" else ALARMS) for e in entries]
        odd = [entry for entry, fine in zip(entries, expected, strict=True) if entry["tool"] == "check" and not fine]
        options.log.write_text("".join(f"{json.dumps(entry)}\n" for entry in odd))
    summarise(entries, tools)


if __name__ == "__main__":
    main()
