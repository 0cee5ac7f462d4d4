"""The reproducer of a probe's case, from the source and the declarations of its workload."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from textwrap import indent
from typing import Any

from gradlint.call import layouts as tensors
from gradlint.call import replay as execute
from gradlint.call.workload import Input, Workload
from gradlint.probes import sync_batch_norm
from gradlint.repro import harness, stand_ins
from gradlint.repro.script import Script, function, table
from gradlint.results import Environment, Result
from gradlint.scan.cases import workload_of


def _module(value: Any) -> str:
    return _module(value.func) if isinstance(value, partial) else str(getattr(value, "__module__", None))


class _CaseScript(Script):
    def __init__(self, result: Result, environment: Environment) -> None:
        self.workload = workload = workload_of(result)
        own = [workload.fn, workload.reference, workload.prepare, *(each.draw for each in workload.inputs.values())]
        super().__init__(result, environment, {m for m in map(_module, own) if m.partition(".")[0] != "torch"})
        self.dtype = f"torch.{result.dtype}"

    def _drawn(self, name: str, shape: str, declared: Input, seed: str) -> str:
        dtype = f"torch.{declared.dtype}" if declared.dtype else self.dtype
        drawn = f"{self.source(tensors.draw_values)}({name}, {shape}, {self.source(declared.draw)}, {dtype}, {seed})"
        if declared.layout in ("constant", "expanded"):
            return f"{self.source(tensors.collapse)}({drawn}, {declared.layout!r})"
        return drawn

    def _placed(self, values: str, layout: str) -> str:
        if layout == "dense":
            return f"{values}.contiguous().to(DEVICE, copy=True)"
        return f"{self.source(tensors.lay_out)}({values}, {layout!r}, DEVICE)"

    def _call(self, fn: str, workload: Workload) -> str:
        options = "".join(f", {name}={self.source(value)}" for name, value in workload.options.items())
        return f"{fn}(**inputs{options})"

    def _collected(self, workload: Workload, seed: str) -> str:
        if not workload.differentiated:
            return f"{self.source(execute.named_tensors)}(result)"
        single = [output.name for output in self.result.outputs] == ["output"]
        return f"{self.source(harness.differentiate if single else harness.differentiate_all)}(result, inputs, {seed})"

    def _prepare(self, workload: Workload) -> Any:
        """gradlint's own only decide whether a case can run, which matters to a reproducer only where that broke."""
        if workload.prepare is sync_batch_norm.kernels_present:
            return stand_ins.batch_norm_ops
        ours = _module(workload.prepare).startswith("gradlint.")
        return None if ours and self.result.status != "error" else workload.prepare

    def _real_run(self, workload: Workload, suffix: str = "", seed: str = "SEED") -> None:
        drawn = [(n, self._drawn(repr(n), self.source(tuple(d.shape)), d, seed)) for n, d in workload.inputs.items()]
        mixed = any(declared.weight for declared in workload.inputs.values())
        placed = []
        for name, declared in workload.inputs.items():
            wide = workload.autocast and "float" in (declared.dtype or "float") and (declared.weight or not mixed)
            tensor = self._placed(f"values[{name!r}]" + ".float()" * wide, declared.layout)
            placed.append((name, tensor + ".requires_grad_()" * declared.grad))

        def dirty(used: str) -> str:
            sizes = f"sorted({{x.numel() * width for x in {used} for width in (x.element_size(), 4)}})"
            return f"{self.source(tensors.dirty_memory)}({sizes}, DEVICE)" if workload.earlier else ""

        seeding = function(
            "grad_output(name, output)",
            "SEEDS[name] = " + self._drawn("f'grad_{name}'", "tuple(output.shape)", workload.grad_output, seed),
            "seed = " + self._placed("SEEDS[name].to(output.dtype)", workload.grad_output.layout),
            dirty("(output, *inputs.values())"),
            "return seed",
        )
        fn = self.source(workload.fn)
        forward = "result = " + self._call(f"torch.compile({fn}, dynamic=False)" if workload.compiled else fn, workload)
        if workload.autocast:
            forward = f"with torch.autocast(torch.device(DEVICE).type, {self.dtype}):\n    {forward}"
        steps = [dirty("inputs.values()"), forward, f"return {self._collected(workload, 'grad_output')}"]
        run = "\n".join(filter(None, [f"torch.manual_seed({seed})", *steps]))
        if prepare := self._prepare(workload):
            run = f"with {self.source(prepare)}(DEVICE):\n{indent(run, '    ')}"
        earlier = (
            f"with {self.source(suppress)}(Exception):\n    got_earlier(draw_earlier())" if workload.earlier else ""
        )
        self.functions += [
            function(f"draw{suffix}()", table("return", drawn)),
            function(
                f"got{suffix}(values)", earlier, table("inputs =", placed), seeding * workload.differentiated, run
            ),
        ]

    def _reference_run(self) -> None:
        workload = self.workload
        leaves = [name for name, declared in workload.inputs.items() if declared.grad]
        own = workload.reference is None
        self.functions.append(
            function(
                "expected(values)",
                f"'''{'The same call' if own else 'The formula'} in float64 on the CPU.'''",
                f"inputs = {self.source(harness.in_float64)}(values, {leaves!r})",
                f"result = {self._call(self.source(workload.reference or workload.fn), workload)}",
                f"return {self._collected(workload, 'lambda name, output: SEEDS[name].double()')}",
            )
        )

    def written(self) -> str:
        workload, result = self.workload, self.result
        self.source(workload.fn)
        if workload.earlier:
            self._real_run(workload.earlier, "_earlier", "SEED + 1")
        self._real_run(workload)
        before = []
        if result.status != "error":
            self._reference_run()
        elif result.cause == "hung":
            self.listing.imports.add("import faulthandler")
            before = [f"faulthandler.dump_traceback_later({max(round(result.seconds), 10)}, exit=True)"]
        random = "F.dropout(" in self.listing.text()
        return self.text(differentiated=workload.differentiated, repeats=workload.repeats, random=random, before=before)


def case_script(result: Result, environment: Environment) -> str:
    """Raises InputError for a workload that cannot be printed."""
    return _CaseScript(result, environment).written()
