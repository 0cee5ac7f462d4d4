"""Calibrates `gradlint.check` on PyTorch's OpInfo samples, beside `gradcheck` and `assert_close`.

Each sample runs as it is, then with its first gradient scaled, then with one element of it zeroed. Planted faults
alternate between those that float64 shares (a wrong formula) and those that it does not (a wrong kernel). The zeroed
element is any that is not zero already; "tiny" counts those under 1e-4 of the largest apart. Each alarm of `check` on
a sample as it is goes to `confirmed`, which uses no part of gradlint.

    python benchmarks/opinfo.py [--samples N] [--ops NAME,..] [--no-peers] [--log FILE]
"""

import argparse
import itertools
import json
import random
import time
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import gradlint
from gradlint.call.replay import named_tensors

SCALES = {torch.float32: 1.001, torch.float16: 1.05, torch.bfloat16: 1.05}
ALARMS = ("fail", "warn")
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


def trained(arguments):
    found = {id(t): t for t in tree_leaves(arguments) if isinstance(t, torch.Tensor) and t.requires_grad}
    return list(found.values())


def as_function(op, sample, fault=None):
    """A function of the sample's trained tensors, wrapped as the suite's own gradient tests wrap it."""
    arguments = (sample.input, sample.args, sample.kwargs)
    dtype = trained(arguments)[0].dtype
    places = {id(tensor): index for index, tensor in enumerate(trained(arguments))}

    def fn(*tensors):
        if fault:
            tensors = (Planted.apply(tensors[0], fault), *tensors[1:])

        def placed(tensor):
            if id(tensor) in places:
                return tensors[places[id(tensor)]]
            promoted = tensors[0].dtype != dtype and tensor.is_floating_point()
            return tensor.to(tensors[0].dtype if promoted else tensor.dtype, copy=True)

        first, args, kwargs = tree_map_only(torch.Tensor, placed, arguments)
        result = op.gradcheck_wrapper(op.get_op(), first, *args, **kwargs)
        return tuple(named_tensors(sample.output_process_fn_grad(result)).values())

    return fn


def gradients(fn, tensors, seeds):
    outputs = fn(*tensors)
    live = [
        (output, seed.to(output.dtype)) for output, seed in zip(outputs, seeds, strict=True) if output.requires_grad
    ]
    found = torch.autograd.grad([o for o, _ in live], tensors, [s for _, s in live], allow_unused=True)
    return [torch.zeros_like(t) if g is None else g.to_dense() for t, g in zip(tensors, found, strict=True)]


def in_float64(tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def by_check(fn, tensors, seeds):
    result = gradlint.check(fn, *tensors, grad_output=seeds).results[0]
    return result.status, f"{result.cause}: {result.message}"


def jacobian_fits(tensors, seeds):
    return sum(map(torch.numel, tensors)) * sum(map(torch.numel, seeds)) <= LARGEST_JACOBIAN


def by_gradcheck(fn, tensors, seeds):
    if not jacobian_fits(tensors, seeds):  # which it builds after any mismatch
        return "skip", ""
    passed = torch.autograd.gradcheck(fn, in_float64(tensors), fast_mode=True, raise_exception=False)
    return "pass" if passed else "fail", ""


def by_assert_close(fn, tensors, seeds):
    got, expected = gradients(fn, tensors, seeds), gradients(fn, in_float64(tensors), seeds)
    try:
        torch.testing.assert_close(got, [e.to(g.dtype) for g, e in zip(got, expected, strict=True)], equal_nan=True)
    except AssertionError:
        return "fail", ""
    return "pass", ""


def confirmed(fn, tensors, seeds):
    """How an alarm shows without gradlint, or None."""
    got, exact = gradients(fn, tensors, seeds), gradients(fn, in_float64(tensors), seeds)
    if any((~g.isfinite() & e.to(g.dtype).isfinite()).any() for g, e in zip(got, exact, strict=True)):
        return "NaN or Inf where the float64 gradient fits the dtype"
    if tensors[0].dtype != torch.float32:
        single = [tensor.detach().float().requires_grad_() for tensor in tensors]
        results = [(*found, *fn(*at)) for at, found in ((tensors, got), (single, gradients(fn, single, seeds)))]
        for half, rounded, true in zip(*results, (*exact, *fn(*in_float64(tensors))), strict=True):
            errors = [(tensor.to(half.dtype) - true).nan_to_num(0, 0, 0) for tensor in (half, rounded)]
            if true.numel() and any(errors[0].norm(p) > 4 * errors[1].norm(p) for p in (2, torch.inf)):
                return "over 4 times the error of the float32 kernel, rounded"
    shaken = [(t * (1 + 1e-3 * torch.rand_like(t))).detach().requires_grad_() for t in in_float64(tensors)]
    defined = jacobian_fits(tensors, seeds) and all(output.isfinite().all() for output in fn(*shaken))
    if defined and not torch.autograd.gradcheck(fn, shaken, raise_exception=False, check_undefined_grad=False):
        return "the full numerical Jacobian disagrees"
    return None


def trials(op, sample, turn, chance):
    """(fault or None, fn, tensors, seeds). A fault is planted only where it changes a finite gradient."""
    tensors = trained((sample.input, sample.args, sample.kwargs))
    if not any(tensor.numel() for tensor in tensors):
        return
    sound, scale = as_function(op, sample), SCALES.get(tensors[0].dtype, 1.001)
    generator = torch.Generator().manual_seed(chance.getrandbits(32))
    try:
        seeds = tuple(torch.randn(output.shape, generator=generator).to(output.dtype) for output in sound(*tensors))
        first = gradients(sound, tensors, seeds)[0].flatten()
    except Exception:  # torch itself does not differentiate this sample
        return
    yield None, sound, tensors, seeds
    live = (first.isfinite() & (first != 0)).nonzero().flatten().tolist()
    if live and not torch.equal(first * scale, first):
        element = chance.choice(live)
        kind = "zeroed" if first[element].abs() >= 1e-4 * float(first[live].abs().max()) else "tiny"
        for fault in (Fault("scaled", turn % 2 == 0, scale), Fault(kind, turn % 2 == 1, element=element)):
            yield fault, as_function(op, sample, fault), tensors, seeds


TOOLS = {"check": by_check, "gradcheck": by_gradcheck, "assert_close": by_assert_close}


def full_name(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


def verdicts(index, most_samples, tools):
    """An entry for each tool's verdict on each trial of one op."""
    op, entries = op_db[index], []
    for dtype in (dtype for dtype in SCALES if dtype in op.supported_backward_dtypes("cpu")):
        chance = random.Random(f"{full_name(op)}/{dtype}")  # the suite reseeds the global generators for each sample
        for turn, sample in enumerate(
            itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=True), most_samples)
        ):
            for (fault, *call), tool in itertools.product(trials(op, sample, turn, chance), tools):
                started = time.process_time()
                try:
                    status, detail = TOOLS[tool](*call)
                except Exception as error:
                    status, detail = "skip", f"raised {error!r}"[:200]
                entry = {"tool": tool, "op": full_name(op), "dtype": str(dtype), "sample": turn, "status": status}
                entry |= {"kind": fault.kind if fault else "sound", "shared": bool(fault and fault.in_float64)}
                entry |= {"seconds": time.process_time() - started, "shapes": [list(t.shape) for t in call[1]]}
                if tool == "check" and not fault and status in ALARMS:
                    entry["confirmed"] = confirmed(*call) or "NOT CONFIRMED"
                entries.append(entry | {"detail": detail})
    return entries


def summarise(entries, tools):
    print(f"{len({entry['op'] for entry in entries})} ops, torch {torch.__version__}")
    print(f"{'tool':13}{'run':8}{'dtype':16}{'samples':>8}{'fail':>7}{'warn':>6}{'skip':>6}{'flagged':>9}")
    counts, alarms, seconds = defaultdict(Counter), defaultdict(Counter), Counter()
    for entry in entries:
        seconds[entry["tool"]] += entry["seconds"]
        for dtype in (entry["dtype"], "all"):
            counts[entry["tool"], entry["kind"], dtype][entry["status"]] += 1
        if "confirmed" in entry:
            alarms[entry["confirmed"]][entry["op"]] += 1
    for key in itertools.product(tools, ("sound", "scaled", "zeroed", "tiny"), (*map(str, SCALES), "all")):
        count = counts[key]
        flagged = (count["fail"] + count["warn"]) / max(count.total(), 1)
        figures = f"{count.total():8}{count['fail']:7}{count['warn']:6}{count['skip']:6}{flagged:9.2%}"
        print("{:13}{:8}{:16}".format(*key) + figures)
    for how, names in alarms.items():
        print(f"{names.total()} alarms, {how}: {', '.join(f'{name} ({count})' for name, count in names.items())}")
    print(", ".join(f"{tool} {spent:.0f} s" for tool, spent in seconds.items()))


def prepare_process():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, help="at most this many for each op and dtype")
    parser.add_argument("--ops", type=lambda text: text.split(","))
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--log", type=Path, help="write each alarm, miss and skip of check here, as JSON lines")
    options = parser.parse_args()
    tools = ["check"] if options.no_peers else list(TOOLS)
    wanted = [
        i for i, op in enumerate(op_db) if op.supports_autograd and (not options.ops or full_name(op) in options.ops)
    ]
    with ProcessPoolExecutor(initializer=prepare_process) as pool:
        by_op = pool.map(partial(verdicts, most_samples=options.samples, tools=tools), wanted)
        entries = list(itertools.chain.from_iterable(by_op))
    if options.log:
        expected = [e["status"] in (("pass",) if e["kind"] == "sound" else ALARMS) for e in entries]
        odd = [entry for entry, fine in zip(entries, expected, strict=True) if entry["tool"] == "check" and not fine]
        options.log.write_text("".join(f"{json.dumps(entry)}\n" for entry in odd))
    summarise(entries, tools)


if __name__ == "__main__":
    main()
