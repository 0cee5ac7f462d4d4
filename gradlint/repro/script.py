"""Writes the reproducer of a result.

A script has four functions of its own: draw() makes the values, got(values) runs the call on the device,
expected(values) runs it in float64, and main() compares the two. The rest is printed from gradlint's own source.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from textwrap import wrap
from typing import Any

from gradlint.call import layouts
from gradlint.call.replay import replay, then_sum
from gradlint.call.workload import Input, Workload
from gradlint.device.backends import PACKAGES, row_named
from gradlint.errors import InputError
from gradlint.report import known_issues, messages, wording
from gradlint.report.summary import Group
from gradlint.repro import harness, higher_order, known_values
from gradlint.repro.declarations import declared_call
from gradlint.repro.source import Listing, block, function, module_of
from gradlint.results import FINDINGS, Cause, Comparison, Environment, Result

# A script that reaches its end prints one of these, which tells its verdict from a crash.
ALL_RIGHT, SOME_WRONG = "All results are right.", "Some results are wrong."
# A fault that comes and goes gets this many chances to show, on memory that is full of NaN.
RACE_REPEATS = 20
_UNSTEADY = (Cause.VARIES_BETWEEN_RUNS, Cause.GARBAGE_VALUES, Cause.STALE_STATE)
# No rounding causes a relative error this large.
GROSS = 0.25
_RESERVED = {"DEVICE", "SEED", "draw", "got", "draw_earlier", "got_earlier", "expected", "main", "grad_output"}
_RESERVED |= {"values", "inputs", "grad_outputs", "given", "name", "output", "fn", "actual", "exact", "wrong", "rank"}
_SETTINGS = {
    "deterministic": "torch.use_deterministic_algorithms({})",
    "tf32_matmul": "torch.backends.cuda.matmul.allow_tf32 = {}",
    "tf32_conv": "torch.backends.cudnn.allow_tf32 = {}",
    "cudnn_benchmark": "torch.backends.cudnn.benchmark = {}",
}
_MKLDNN_SETTINGS = _SETTINGS | {"tf32_conv": "torch.backends.mkldnn.allow_tf32 = {}"}


def header(result: Result, environment: Environment, remarks: Sequence[str] = ()) -> str:
    """Returns the comment that starts a script: the finding, any remarks, and the environment."""
    verdict = f"{result.status}: {result.cause}" if result.cause else result.status
    libraries = [f"{name} {version}" for name, version in environment.libraries.items()]
    texts = [
        f"{result.id}, seed {result.seed}",
        " ".join(filter(None, (f"{verdict}.", wording.stated(result.message), messages.onset(Group([result], 1))))),
        messages.known(result),
        *remarks,
        ", ".join([*wording.environment_of(environment), *filter(None, [environment.platform]), *libraries]),
    ]
    lines = [line for text in texts for line in wrap(wording.printable(text), 110, break_long_words=False)]
    # Python reads a file's encoding from a comment in its first two lines, so those hold no text from the report.
    fixed = ["Written by `gradlint repro`. It exits with status 0 only if the results below are right.", ""]
    return "".join(f"# {line}".rstrip() + "\n" for line in fixed + lines)


def code(result: Result, environment: Environment, tensors_file: str | None = None) -> str:
    """Returns a script without its header, or raises InputError.

    `tensors_file` holds the values of a recorded call, and is relative to the script. Without it, values are drawn.
    """
    known_values.check(result, environment)
    return _Writer(result, environment, tensors_file).text()


def _dictionary(lead: str, entries: Iterable[tuple[str, str]]) -> str:
    return "\n".join([f"{lead} {{", *(f"    {name!r}: {source}," for name, source in entries), "}"])


class _Writer:
    def __init__(self, result: Result, environment: Environment, tensors_file: str | None) -> None:
        self.result, self.environment, self.tensors_file = result, environment, tensors_file
        self.call = declared_call(result)
        self.workload = workload = self.call.workload
        own = [workload.fn, workload.reference, workload.prepare, *(each.draw for each in workload.inputs.values())]
        self.listing = Listing({m for m in map(module_of, own) if m.partition(".")[0] != "torch"}, _RESERVED)
        self.source = self.listing.expression
        self.backend = row_named(known_issues.backend(environment))
        if package := PACKAGES.get(environment.device.partition(":")[0]):
            self.listing.imports.add(f"import {package}")

    def _drawn(self, name: str, shape: str, declared: Input, seed: str) -> str:
        dtype = f"torch.{declared.dtype or self.result.dtype}"
        drawn = f"{self.source(layouts.draw_values)}({name}, {shape}, {self.source(declared.draw)}, {dtype}, {seed})"
        if declared.layout in ("constant", "expanded"):
            return f"{self.source(layouts.collapse)}({drawn}, {declared.layout!r})"
        return drawn

    def _placed(self, values: str, name: str, layout: str, device: str = "DEVICE") -> str:
        if self.backend.is_lazy:  # its tensors have no strides
            return f"{values}.to(DEVICE, copy=True)"
        if name in self.call.strides:
            return f"{self.source(layouts.with_strides)}({values}, {self.call.strides[name]!r}, DEVICE)"
        return f"{self.source(layouts.lay_out)}({values}, {layout!r}, {device})"

    def _bound(self, fn: Any, workload: Workload, *, compiled: bool = False, differences: bool = False) -> str:
        """Returns the source of `fn` as a function of the inputs alone, or that of its derivatives in each mode."""
        source = self.source(fn)
        if workload.summed:
            source = f"{self.source(then_sum)}({source})"
        if compiled:
            source = f"torch.compile({source}, dynamic=False, backend={self.backend.compiler!r})"
        options = [f"{name}={self.source(value)}" for name, value in workload.options.items()]
        source = f"{self.source(partial)}({source}, {', '.join(options)})" if options else source
        if not self.call.modes:
            return source
        derive = self.source(higher_order.with_differences if differences else higher_order.derivatives)
        return f"{self.source(partial)}({derive}, {source}, {self.source(list(self.call.modes))})"

    def _draw(self, signature: str, workload: Workload, seed: str) -> str:
        if self.tensors_file:
            self.listing.imports.add("from pathlib import Path")
            path = f"Path(__file__).parent / {self.tensors_file!r}"
            return function(signature, f"return torch.load({path}, weights_only=True)")
        grad_outputs = {f"grad_{name}": declared for name, declared in (self.call.grad_outputs or {}).items()}
        entries = []
        for name, declared in {**workload.inputs, **grad_outputs}.items():
            drawn = self._drawn(repr(name), self.source(tuple(declared.shape)), declared, seed)
            if _may_overlap(declared.shape, self.call.strides.get(name)):  # the reference needs the same repeats
                drawn = f"{self.source(layouts.with_strides)}({drawn}, {self.call.strides[name]!r}, 'cpu')"
            entries.append((name, drawn))
        return function(signature, _dictionary("return", entries))

    def _grad_output(self, workload: Workload, seed: str) -> list[str]:
        """Returns the statements that define grad_output(name, output). Its values are kept for the reference."""
        signature = "grad_output(name, output)"
        if self.call.modes or not workload.differentiated:
            return [function(signature, "return None")]
        if self.call.grad_outputs is not None:
            placed = [(n, self._placed(f"values[{f'grad_{n}'!r}]", f"grad_{n}", "")) for n in self.call.grad_outputs]
            return [_dictionary("grad_outputs =", placed), function(signature, "return grad_outputs.get(name)")]
        declared = workload.grad_output
        body = [
            "values[f'grad_{name}'] = " + self._drawn("f'grad_{name}'", "tuple(output.shape)", declared, seed),
            "given = " + self._placed("values[f'grad_{name}'].to(output.dtype)", "", declared.layout, "output.device"),
        ]
        if workload.earlier:
            body.append(f"{self.source(layouts.dirty_memory_like)}([output, *inputs.values()], DEVICE)")
        return [function(signature, *body, "return given")]

    def _got(self, signature: str, workload: Workload, seed: str, autocast: str | None) -> str:
        placed = []
        for name, declared in workload.inputs.items():
            values = f"values[{name!r}].float()" if name in workload.float32_inputs else f"values[{name!r}]"
            tensor = self._placed(values, name, declared.layout, "'cpu'" if declared.on_host else "DEVICE")
            placed.append((name, f"{tensor}.requires_grad_()" if declared.grad else tensor))
        arguments = "fn, inputs, grad_output"
        if autocast:
            arguments += f", autocast=(torch.device(DEVICE).type, torch.{autocast})"
        run = [f"fn = {self._bound(workload.fn, workload, compiled=workload.compiled)}", f"torch.manual_seed({seed})"]
        if "import torch_xla" in self.listing.imports:  # torch does not seed its generator
            run.append(f"torch_xla.manual_seed({seed})")
        if workload.earlier:
            run.append(f"{self.source(layouts.dirty_memory_like)}(inputs.values(), DEVICE)")
        run.append(f"return {self.source(harness.by_name)}(*{self.source(replay)}({arguments}))")
        if workload.prepare:
            run = [block(f"with {self.source(workload.prepare)}(DEVICE)", *run)]
        return function(signature, _dictionary("inputs =", placed), *self._grad_output(workload, seed), *run)

    def _expected(self) -> str:
        workload = self.workload
        requires_grad = {name: declared.grad for name, declared in workload.inputs.items()}
        reference = f"{self.source(harness.in_float64)}(fn, values, {self.source(requires_grad)})"
        fn = (
            workload.fn if self.call.modes and self.result.route == "differences" else workload.reference or workload.fn
        )
        return function(
            "expected(values)",
            f"fn = {self._bound(fn, workload, differences=self.result.route == 'differences')}",
            f"return {self.source(harness.with_same_draws)}(lambda: got(dict(values)), lambda: {reference})",
        )

    def _test_and_limit(self, comparison: Comparison) -> str:
        # A NaN was judged without a limit, and may be finite garbage the next time. The limit of a row or of a zero
        # that passed applies to no other.
        if comparison.nan or comparison.inf or (comparison.status == "pass" and comparison.test in ("row", "zero")):
            return f"{self.source(harness.gross)}, {GROSS}"
        if comparison.test is None or comparison.limit is None:
            raise InputError(f"the report does not say what limit {comparison.name} was held to")
        # It moves towards the verdict first, so that rounding it to four digits cannot change the verdict.
        limit = float(f"{comparison.limit * (0.999 if comparison.status in FINDINGS else 1.001):.4g}")
        return f"{self.source(getattr(harness, comparison.test))}, {self.source(limit)}"

    def _derivative_comparison(self, comparison: Comparison) -> str:
        """The script draws its own directions, so it holds a derivative to a relative limit."""
        name, error = comparison.name, comparison.error
        test, limit = harness.gross, GROSS
        if error and comparison.status in FINDINGS:
            test, limit = harness.relative, min(error / 3, GROSS)
        elif comparison.resolution:
            test, limit = harness.relative, 2 * comparison.resolution
        tensors = f"actual[{name!r}], exact[{name!r}]"
        if self.result.route == "differences":
            limit = min(limit, 0.01)
            tensors = f"exact[{name!r}], exact[{f'differences for {name}'!r}]"
        limit_source = self.source(float(f"{limit:.2g}"))
        return f"wrong |= {self.source(harness.is_wrong)}({name!r}, {tensors}, {self.source(test)}, {limit_source})"

    def _comparisons(self) -> list[str]:
        """Returns the statements that judge the tensors that were wrong or, for a pass, all that were judged."""
        result = self.result
        if self.call.modes and (judged := [each for each in result.gradients if each.status == result.status]):
            return ["exact = expected(values)", *map(self._derivative_comparison, judged)]
        suffix = ".grad" if self.workload.differentiated else ""
        named = [(c.name + suffix, c) for c in result.gradients] + [(c.name, c) for c in result.outputs]
        against_float64, by_differences = [], []
        for key, comparison in named:
            if comparison.status != result.status:
                continue
            is_wrong = self.source(harness.is_wrong)
            if result.route == "differences" and comparison.test is None and not comparison.nan + comparison.inf:
                limit = self.source(float(f"{min(comparison.error or math.inf, 0.01) / 10:.2g}"))
                slopes = f"{self.source(harness.slopes)}(expected, values, {comparison.name!r}, {limit})"
                label, test = f"slopes along {comparison.name}", self.source(harness.relative)
                by_differences.append(f"wrong |= {is_wrong}({label!r}, *{slopes}, {test}, {limit})")
            else:
                tensors = f"actual[{key!r}], exact[{key!r}]"
                against_float64.append(f"wrong |= {is_wrong}({key!r}, {tensors}, {self._test_and_limit(comparison)})")
                # These two tests see only what is at least half wrong, and on other values the fault may be milder.
                if comparison.test in ("row", "zero") and (comparison.error or 0) > GROSS:
                    relative = self.source(harness.relative)
                    against_float64.append(f"wrong |= {is_wrong}({key!r}, {tensors}, {relative}, {GROSS / 2})")
        if against_float64:
            return ["exact = expected(values)", *against_float64, *by_differences]
        if not by_differences:
            raise InputError("the report has no figures for it, so a script would have nothing to check")
        return by_differences

    def _settings(self) -> list[str]:
        lines = ["print('torch', torch.__version__, 'on', DEVICE)"]
        if self.environment.threads:
            lines.append(f"torch.set_num_threads({self.environment.threads})")
        settings = _MKLDNN_SETTINGS if self.backend.switches == "mkldnn" else _SETTINGS
        for name, value in self.environment.flags.items():
            if name in settings and (value or "tf32" in name):  # the others are off by default
                is_turned_off = "tf32" in name and "tf32" in self.result.axes
                lines.append(settings[name].format(bool(value) and not is_turned_off))
        if self.result.cause == Cause.HUNG:
            self.listing.imports.add("import faulthandler")
            lines.append(f"faulthandler.dump_traceback_later({max(round(self.result.seconds), 10)}, exit=True)")
        return lines

    def _main(self) -> str:
        result, repeats, ranked = self.result, self.workload.repeats, self.result.ranks > 1

        def on_rank_zero(*statements: str) -> list[str]:
            return [block("if rank == 0", *statements)] if ranked else list(statements)

        trial = []
        if result.cause in _UNSTEADY or any(tensor.nan for tensor in (*result.gradients, *result.outputs)):
            repeats = max(repeats, RACE_REPEATS)
            sizes = "[size << n for n in range(4, 20) for size in (4, 5, 6, 7)]"
            trial.append(f"{self.source(layouts.dirty_memory)}({sizes}, DEVICE)")
        if self.workload.earlier:
            trial.append(block(f"with {self.source(suppress)}(Exception)", "got_earlier(draw_earlier())"))
        if result.status == "error":
            trial.append("got(values)")
        else:
            trial += ["actual = got(values)", *on_rank_zero(*self._comparisons())]
        if repeats > 1:
            stop = [] if ranked else [block("if wrong", "break")]  # ranks must all make the same number of calls
            trial = [block(f"for _ in range({repeats})", *trial, *stop)]
        return function(
            "main(rank)" if ranked else "main()",
            *self._settings(),
            "values, wrong = draw(), False",
            *trial,
            *on_rank_zero(f"print({SOME_WRONG!r} if wrong else {ALL_RIGHT!r})"),
            "return int(wrong)",
        )

    def text(self) -> str:
        result, workload = self.result, self.workload
        self.source(workload.fn)
        if workload.reference and result.status != "error":
            self.source(workload.reference)
        the_call = self.listing.take_definitions()
        own = [self._draw("draw()", workload, "SEED"), self._got("got(values)", workload, "SEED", self.call.autocast)]
        if workload.earlier:
            own.append(self._draw("draw_earlier()", workload.earlier, "SEED + 1"))
            own.append(self._got("got_earlier(values)", workload.earlier, "SEED + 1", None))
        if result.status != "error":
            own.append(self._expected())
        own.append(self._main())
        device, start = self.environment.device, "raise SystemExit(main())"
        if result.ranks > 1:
            device, start = device.partition(":")[0], f"{self.source(harness.on_ranks)}(main, {result.ranks}, DEVICE)"
        top = f"{self.listing.top()}\n\nDEVICE, SEED = {device!r}, {result.seed}"
        helpers = "# The rest only draws values, runs the call and compares tensors.\n"
        helpers += "\n\n\n".join(self.listing.take_definitions())
        return "\n\n\n".join([top, *the_call, *own, helpers, block("if __name__ == '__main__'", start)]) + "\n"


def _may_overlap(shape: tuple[int, ...], stride: tuple[int, ...] | None) -> bool:
    """Says whether two elements may share memory, as they do after `expand` or `unfold`."""
    span = 1
    for step, size in sorted(zip(stride or (), shape, strict=False)):
        if size > 1 and step < span:
            return True
        span += (size - 1) * step
    return False
