"""Declares the call behind a result as a Workload, whether it is a probe's case or a call that the audit recorded."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from gradlint.call.workload import Draw, Input, Workload
from gradlint.errors import InputError
from gradlint.probes import sync_batch_norm
from gradlint.probes.grad_scaler import scaler_works
from gradlint.repro import known_values, stand_ins
from gradlint.repro.batch_norm_ops import batch_norm_ops
from gradlint.repro.higher_order import SECOND_ORDER_MODES
from gradlint.repro.opinfo import printed_workload
from gradlint.repro.source import Written, function, module_of
from gradlint.results import OPINFO, CallRecord, Result, TensorStats
from gradlint.scan.axes.rewrite import with_values
from gradlint.scan.cases import workload_of

_IN_PLACE = re.compile(r".*([^_]_|__setitem__|__i(add|sub|mul|div|truediv|floordiv|pow|mod)__)")
# Strings are options such as "mean", einsum's equations and device names. None needs a slash or a quote.
_OPTION = r"[\w .,:>-]{0,200}"


@dataclass(frozen=True)
class DeclaredCall:
    """A Workload, with what only a recorded call knows exactly."""

    workload: Workload
    # The dtype of the autocast region around the forward.
    autocast: str | None
    # These replace the named layouts of the inputs and the grad_outputs.
    strides: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # By the name of their output. With None, each output gets one that is drawn as the workload says.
    grad_outputs: Mapping[str, Input] | None = None
    # The ways of differentiating that the script takes in place of one backward pass.
    modes: tuple[str, ...] = ()


def declared_call(result: Result) -> DeclaredCall:
    """The result must have passed `known_values.check`."""
    if result.target == OPINFO and result.call is None:
        return _of_sample(result)
    return _of_case(result) if result.call is None else _of_record(result.call)


def _of_case(result: Result) -> DeclaredCall:
    def standing_alone(workload: Workload) -> Workload:
        prepare = workload.prepare
        if prepare is sync_batch_norm.kernels_present:
            prepare = batch_norm_ops
        elif module_of(prepare).startswith("gradlint.") and not (prepare is scaler_works and result.status == "error"):
            prepare = None  # gradlint's others only decide whether a case can run, and this one ran
        return replace(workload, prepare=prepare, earlier=workload.earlier and standing_alone(workload.earlier))

    workload = workload_of(result)
    return DeclaredCall(standing_alone(workload), result.dtype if workload.autocast else None, modes=_modes(result))


def _of_sample(result: Result) -> DeclaredCall:
    workload = printed_workload(result.case)
    if level := result.axes.get("values"):
        workload = with_values(workload, level, result.dtype)
    strides = {name: each.strides for name, each in workload.inputs.items() if each.strides and not each.on_host}
    return DeclaredCall(workload, None, strides, modes=_modes(result))


def _modes(result: Result) -> tuple[str, ...]:
    """Returns the modes that gave the result's tensors. A case that raised has none, and so takes all of its axis."""
    if "second_order" not in result.axes:
        return ("forward",) if "forward_mode" in result.axes else ()
    names = [each.name for each in result.gradients]
    judged = [mode for start, mode in SECOND_ORDER_MODES.items() if any(name.startswith(start) for name in names)]
    return tuple(judged or SECOND_ORDER_MODES.values())


def _of_record(call: CallRecord) -> DeclaredCall:
    used: set[str] = set()
    real, wide = _body(call, used, wide=False), _body(call, used, wide=True)
    declared = {
        name: Input(stats.shape, _stand_in(stats), stats.dtype, stats.requires_grad)
        for name, stats in call.tensors.items()
    }
    imports = ("import torchvision",) if call.function.startswith("torch.ops.torchvision.") else ()
    fn = Written("call", function("call(**inputs)", *real), imports)
    reference = Written("call_in_float64", function("call_in_float64(**inputs)", *wide), imports)
    inputs = {name: each for name, each in declared.items() if name in used}
    return DeclaredCall(
        Workload(fn, inputs, reference=None if wide == real else reference),  # type: ignore[arg-type]
        call.autocast,
        {name: stats.stride for name, stats in call.tensors.items()},
        {
            name.removeprefix("grad_"): each
            for name, each in declared.items()
            if name.startswith("grad_") and name not in used
        },
    )


def _body(call: CallRecord, used: set[str], *, wide: bool) -> list[str]:
    """Returns the statements that make the call, and adds the names of its tensors to `used`.

    With `wide`, arguments that name a floating-point dtype or a device name float64 and the CPU.
    """

    def argument(value: Any) -> str:
        match value:
            case None | bool() | int():
                return repr(value)
            case float() if math.isfinite(value):
                return repr(value)
            case str():
                return repr(known_values.matching("an argument", value, _OPTION))
            case list():
                return f"[{', '.join(map(argument, value))}]"
            case {"tensor": str(name)}:
                used.add(known_values.one_of("a tensor of its call", name, call.tensors))
                return f"inputs[{name!r}]"
            case {"float": "inf" | "-inf" | "nan" as text}:
                return f"float({text!r})"
            case {"device": str()}:
                return "'cpu'" if wide else "DEVICE"
            case {"torch": str(name)}:
                known_values.one_of("a dtype or layout", name, (*known_values.TENSOR_DTYPES, *known_values.FORMATS))
                return "torch.float64" if wide and name in known_values.FLOAT_DTYPES else f"torch.{name}"
            case {"tuple": [part]}:
                return f"({argument(part)},)"
            case {"tuple": list(parts)}:
                return f"({', '.join(map(argument, parts))})"
            case {"slice": [start, stop, step]}:
                return f"slice({argument(start)}, {argument(stop)}, {argument(step)})"
            case {"ellipsis": None}:
                return "..."
        raise InputError(f"its call has the argument {value!r:.200}, which is not a value that gradlint writes")

    op = known_values.torch_op(call.function)
    arguments = [argument(value) for value in call.args]
    for key, value in call.keywords.items():
        if keyword.iskeyword(known_values.matching("a keyword", key, r"[A-Za-z]\w{0,63}")):
            raise InputError(f"its call has the keyword {key!r}, which Python reserves")
        arguments.append(f"{key}={argument(value)}")
    expression = f"{op}({', '.join(arguments)})"
    in_place = _IN_PLACE.fullmatch(op) or call.keywords.get("inplace") is True
    if in_place and call.args and arguments[0].startswith("inputs["):
        target = arguments[0]
        return [
            f"{target} = {target}.clone()  # an in-place op may not write to a leaf",
            expression,
            f"return {target}",
        ]
    return [f"return {expression}"]


def _stand_in(stats: TensorStats) -> Draw:
    draw: Draw
    if stats.dtype in known_values.FLOAT_DTYPES:
        figures = stats.model_dump(include={"mean", "std", "column_std", "low", "high"})
        figures = {key: float(f"{value:.6g}") for key, value in figures.items()}
        draw = partial(stand_ins.floats_like, **figures)
    else:
        low, high, commonest = round(stats.low), round(stats.high), round(stats.commonest, 4)
        draw = partial(stand_ins.indices_like, low=low, high=high, commonest=commonest, ascending=stats.ascending)
    if mask := stats.mask:
        value = -math.inf if mask.value is None else mask.value
        return partial(stand_ins.masked, draw=draw, value=value, whole_rows=mask.whole_rows, share=round(mask.share, 4))
    return draw
