"""The reproducer of a call in a user's own step. A report is data, so nothing in it becomes code unchecked."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from gradlint.call import layouts as tensors
from gradlint.errors import InputError
from gradlint.repro import harness
from gradlint.repro.script import Script, function, table
from gradlint.results import CallRecord, Environment, Result, TensorStats

_HOMES = r"(Tensor|nn\.functional|linalg|special|fft|ops\.(aten|torchvision)\.\w+|ops\.torchvision)"
_OPS = re.compile(rf"torch\.({_HOMES}\.)?\w+(\.__get__)?", re.ASCII)
# What torch has, in the same places, for reading and writing files and code.
_NOT_OPS = re.compile(r"load|save|file|import|compile|package|__(reduce|class|[gs]etattr|setstate)")
_CONSTANT = re.compile(r"b?float\d+\w*|u?int\d+|bool|strided|\w+_format|channels_last(_3d)?", re.ASCII)


def _constant(name: str) -> str:
    if not _CONSTANT.fullmatch(name):
        raise InputError(f"its call names {name!r}, which is not a dtype or a layout")
    return f"torch.{name}"


class _CallScript(Script):
    def _argument(self, value: Any) -> str:
        match value:
            case {"tensor": str(name)}:
                return f"inputs[{name!r}]"
            case {"float": "inf" | "-inf" | "nan" as text}:
                return f"float({text!r})"
            case {"device": _}:
                return "'cpu' if wide else DEVICE"
            case {"torch": str(name)}:
                return f"torch.float64 if wide else {_constant(name)}" if "float" in name else _constant(name)
            case {"tuple": list(parts)}:
                return f"({', '.join(map(self._argument, parts))}{',' * (len(parts) == 1)})"
            case {"slice": list(parts)}:
                return f"slice({', '.join(map(self._argument, parts))})"
            case {"ellipsis": _}:
                return "..."
            case list():
                return f"[{', '.join(map(self._argument, value))}]"
        return self.source(value)

    def _stand_in(self, name: str, sketch: TensorStats) -> str:
        if "float" in sketch.dtype:
            figures = sketch.model_dump(include={"mean", "std", "column_std", "low", "high"})
            figures = {key: float(f"{value:.6g}") for key, value in figures.items()}
            draw = partial(harness.alike, **figures)
        else:
            share = round(sketch.commonest, 4)
            low, high = round(sketch.low), round(sketch.high)
            draw = partial(harness.indices_alike, low=low, high=high, commonest=share, ascending=sketch.ascending)
        arguments = f"{name!r}, {sketch.shape!r}, {self.source(draw)}, {_constant(sketch.dtype)}, SEED"
        drawn = f"{self.source(tensors.draw_values)}({arguments})"
        return (
            f"{self.source(harness.with_strides)}({drawn}, {sketch.stride!r}, 'cpu')" if 0 in sketch.stride else drawn
        )

    def written(self, call: CallRecord, saved: str | None) -> str:
        if not _OPS.fullmatch(call.function) or _NOT_OPS.search(call.function):
            raise InputError(f"{call.function!r} is not one of torch's own ops")
        if "torchvision" in call.function:
            self.listing.imports.add("import torchvision")
        if saved:
            self.listing.imports.add("from pathlib import Path")
            draw = f"return torch.load(Path(__file__).parent / {saved!r}, weights_only=True)"
        else:
            draw = table("return", ((name, self._stand_in(name, sketch)) for name, sketch in call.tensors.items()))
            self.remarks.append(
                "The values are stand-ins with the mean, spread and range of the real ones, so a fault that needs "
                "those may not show. To keep them: gradlint run --save-tensors."
            )
        arguments = [self._argument(value) for value in call.args]
        if not all(key.isidentifier() for key in call.keywords):
            raise InputError("its call has a keyword that is not a name")
        arguments += [f"{key}={self._argument(value)}" for key, value in call.keywords.items()]
        strided = self.source(harness.with_strides)
        placed = [
            (
                name,
                f"{strided}(values[{name!r}], {sketch.stride!r}, DEVICE)" + ".requires_grad_()" * sketch.requires_grad,
            )
            for name, sketch in call.tensors.items()
        ]
        leaves = [name for name, sketch in call.tensors.items() if sketch.requires_grad]
        collect = self.source(harness.differentiate_all)
        seed = "lambda name, output: inputs.get(f'grad_{name}')"
        self.functions += [
            function(
                "call(inputs, wide)",
                # An in-place op may not write to a leaf.
                "inputs = {name: x.clone() if x.requires_grad else x for name, x in inputs.items()}"
                * bool(re.search(r"_(\.|$)", call.function) or call.keywords.get("inplace")),
                f"return {call.function}({', '.join(arguments)})",
            ),
            function("draw()", draw),
            function(
                "got(values)",
                table("inputs =", placed),
                "SEEDS.update({name[5:]: x for name, x in values.items() if name.startswith('grad_output')})"
                * bool(leaves),
                f"return {collect}(call(inputs, wide=False), inputs, {seed})",
            ),
            function(
                "expected(values)",
                "'''The same call in float64 on the CPU.'''",
                f"inputs = {self.source(harness.in_float64)}(values, {leaves!r})",
                f"return {collect}(call(inputs, wide=True), inputs, {seed})",
            ),
        ]
        return self.text(differentiated=bool(leaves))


def call_script(result: Result, environment: Environment, saved: str | None) -> str:
    """`saved` is the file of the call's tensors, relative to the script. Without one, stand-ins are drawn."""
    assert result.call is not None
    return _CallScript(result, environment).written(result.call, saved)
