"""Answers the command's questions about OpInfo, in a worker."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from gradlint.errors import InputError, Unsupported, first_line, unknown
from gradlint.op_rules.opinfo import LEFT_OUT, RIGHT_HAND_SIDES
from gradlint.probes.opinfo import choice
from gradlint.probes.opinfo.printing import statements
from gradlint.probes.opinfo.samples import Sample, differentiable_ops
from gradlint.probes.opinfo.workload import LISTED_DEVICES, sample_of, takes, workload_of_sample
from gradlint.results import OPINFO, Case, Result
from gradlint.scan.opinfo.messages import Answer, ListCases, PrintedSample, PrintedTensor, PrintSample

AXES = ("values", "forward_mode", "second_order")
# The other levels would put an input on a kink, or outside a domain that OpInfo does not declare.
VALUES = (*choice.SCALES, "loss-scaled")
# How many samples get each of these axes: in float32, and in half precision.
_HIGHER_ORDER_SAMPLES = {"forward_mode": (6, 1), "second_order": (2, 0)}

# The params that name a sample, and the axes to run it under.
_Row = tuple[dict[str, Any], dict[str, str]]


def _named(texts: Iterable[str], names: Collection[str]) -> set[str]:
    """Returns the ops that these texts name. `conv2d` stands for `nn.functional.conv2d` too."""
    found = set()
    for text in texts:
        matches = {name for name in names if text.lower() in (name.lower(), name.removeprefix("nn.functional."))}
        if not matches:
            raise InputError(unknown("op", text, names))
        found |= matches
    return found


def _higher_order(op: Any, axes: Collection[str]) -> list[str]:
    supported = {"forward_mode": op.supports_forward_ad, "second_order": op.supports_gradgrad}
    return [axis for axis in supported if supported[axis] and axis in axes]


def _rows(op: Any, samples: dict[int, Sample], dtype: str, axes: Collection[str]) -> Iterator[_Row]:
    yield from (({"sample": number}, {}) for number in samples)
    fullest = choice.fullest_first(samples)
    for level in VALUES if fullest and "values" in axes else ():
        if level not in choice.SCALES or choice.is_in_declared_domain(op, choice.scaled(samples[fullest[0]], level)):
            yield {"sample": fullest[0]}, {"values": level}
    for axis in _higher_order(op, axes):
        count = _HIGHER_ORDER_SAMPLES[axis][dtype != "float32"]
        numbers = [*fullest[:1], *choice.evenly(sorted(fullest[1:]), count)][:count]
        yield from (({"sample": number}, {axis: "on"}) for number in numbers)
    if rhs := RIGHT_HAND_SIDES.get(op.name):
        for number in [number for number in fullest if choice.is_batch_of_systems(samples[number], rhs)][:1]:
            for chosen in ({}, *({axis: "on"} for axis in _higher_order(op, axes))):
                yield {"sample": number, "rhs": "shared"}, chosen


def _case(op: Any, dtype: str, params: dict[str, Any], axes: dict[str, str], seed: int) -> Case:
    params = {"variant": op.variant_test_name, **params} if op.variant_test_name else params
    labels = {name: f"{name}={value}" for name, value in (params | axes).items()}
    return Case(
        id=f"{op.name}/{OPINFO}/{dtype}/{','.join(labels.values())}",
        probe=op.name,
        target=OPINFO,
        dtype=dtype,
        params=params,
        axes=axes,
        conditions=tuple(label for name, label in labels.items() if name != "sample"),
        seed=seed,
    )


def _cases_of(name: str, op: Any, question: ListCases, device: torch.device) -> list[Case]:
    """Raises Unsupported if the op has none."""
    if name in LEFT_OUT:
        raise Unsupported(LEFT_OUT[name])
    if device.type in LISTED_DEVICES:
        dtypes = [dtype for dtype in question.dtypes if takes(op, dtype, device.type)]
    else:
        # An op that takes float32 on no listed device is one for complex numbers.
        is_real = any(takes(op, dtype, kind) for kind in LISTED_DEVICES for dtype in choice.MOST_SAMPLES)
        dtypes = list(question.dtypes) if is_real else []
    if not dtypes:
        raise Unsupported(f"OpInfo lists no gradient for it in {' or '.join(question.dtypes)} on {device.type}")
    cases = [
        _case(op, dtype, params, axes, question.seed)
        for dtype in dtypes
        for params, axes in _rows(op, choice.chosen_samples(name, dtype, question.seed), dtype, question.axes)
    ]
    if not cases:
        raise Unsupported("none of its samples is small and has something to differentiate")
    return cases


def _skipped(id: str, probe: str, reason: str) -> Result:
    return Result(id=id, probe=probe, target=OPINFO, dtype="", status="skip", message=reason)


def _listed(question: ListCases, device: torch.device) -> Answer:
    ops = differentiable_ops()
    names = {op.name for op in ops.values()}
    wanted = (_named(question.ops.select, names) or names) - _named(question.ops.ignore, names)
    if not wanted:
        raise InputError("--ignore leaves no op to run")
    cases: list[Case] = []
    unplanned = []
    if others := [axis for axis in question.axes if axis not in AXES]:
        unplanned.append(_skipped("axes", "axes", f"these axes do not apply to OpInfo's samples: {', '.join(others)}"))
    for name, op in ops.items():
        try:
            cases += _cases_of(name, op, question, device) if op.name in wanted else []
        except Unsupported as reason:
            unplanned.append(_skipped(name, op.name, str(reason)))
        except Exception as error:
            unplanned.append(_skipped(name, op.name, f"OpInfo could not make its samples ({first_line(error)})"))
    return Answer(cases=tuple(cases), unplanned=tuple(unplanned))


def _printed(case: Case) -> PrintedSample:
    sample, tensors = sample_of(case), {}
    for name, declared in workload_of_sample(case).inputs.items():
        # Nine digits tell any two float32 numbers apart.
        digits = ".17g" if declared.dtype == "float64" else ".9g"
        tensors[name] = PrintedTensor(
            shape=declared.shape,
            strides=declared.strides or (),
            dtype=str(declared.dtype),
            grad=declared.grad,
            on_host=declared.on_host,
            values=" ".join(format(value, digits) for value in sample.tensors[name].double().flatten().tolist()),
        )
    call, wide_call = (tuple(statements(sample, case.probe, wide=wide)) for wide in (False, True))
    return PrintedSample(call=call, wide_call=wide_call, tensors=tensors)


def answer(question: ListCases | PrintSample, device: torch.device) -> Answer:
    try:
        if isinstance(question, ListCases):
            return _listed(question, device)
        return Answer(printed=_printed(question.case))
    except (InputError, Unsupported) as error:
        return Answer(refusal=str(error))
