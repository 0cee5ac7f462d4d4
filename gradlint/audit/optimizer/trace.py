"""Follows a few parameters through the step of an optimizer for which there is no formula.

The optimizer's code is never run again, so nothing in it can happen twice: no counter, random draw, collective or
native kernel. Instead, each elementwise op that it applies to a followed parameter is noted, with samples of its real
operands and of its result. Those ops are torch's own, and can be repeated in float64 on the samples.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.capture.sampling import sample
from gradlint.audit.capture.tensors import is_partial, is_plain, local_shard
from gradlint.audit.step.context import AuditContext
from gradlint.call.replay import Named
from gradlint.call.tensors import tensors_among
from gradlint.op_rules.names import public_name
from gradlint.op_rules.step_ops import (
    ELEMENTWISE_ON_PAIRS,
    FOREACH,
    TAKE_NUMBERS_AS_VECTOR,
    OpKind,
    base_name,
    op_kind,
)
from gradlint.torch_private import tree_map_only

# A step that iterates, as a line search does, is followed through this many ops for each parameter.
MOST_OPS = 128


class SampledOp(NamedTuple):
    name: str
    # It takes tensors like `operands`, which it may change, and returns the op's result.
    run: Callable[..., Tensor]
    operands: Named
    result: Tensor
    is_copy: bool
    # If the op wrote to the parameter, this is a sample of the parameter from just before.
    overwritten: Tensor | None


@dataclass(eq=False)
class ParamTrace:
    """What one step did to one parameter, to its state, and to the tensors that it computed from them."""

    ops: list[SampledOp] = field(default_factory=list)
    # The ops with these names could not be sampled, and were passed on to be judged as calls of their own.
    other_ops: set[str] = field(default_factory=set)
    # The ops with these names are not judged at all.
    missed_ops: set[str] = field(default_factory=set)
    # The step drew random numbers, for this parameter or another.
    draws: bool = False


class _Operand:
    """Stands for a tensor among the arguments of a sampled op."""

    def __init__(self, name: str) -> None:
        self.name = name


class _Part(NamedTuple):
    """The part of a call that concerns one followed parameter. A foreach call has one for each place in its lists."""

    param: Tensor
    place: int
    # The op is known to write to this tensor.
    destination: Tensor | None
    # Until the op has run, its `result` is only an operand that has been expanded to the shape that is expected.
    op: SampledOp | None


def _split(fn: Any, args: Any, kwargs: dict[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
    """Returns the arguments of a call. For a foreach call, it returns them once for each place, in lists of one."""
    lists = [value for value in (*args, *kwargs.values()) if isinstance(value, list | tuple)]
    if not (public_name(fn).startswith(FOREACH) and lists):
        return [(args, kwargs)]

    def at(place: int, value: Any) -> Any:
        if isinstance(value, Tensor) and value.dim() == 1 and base_name(fn) in TAKE_NUMBERS_AS_VECTOR:
            return [value[place].item()]
        return [value[place]] if isinstance(value, list | tuple) else value

    return [
        (tuple(at(place, value) for value in args), {name: at(place, value) for name, value in kwargs.items()})
        for place in range(len(lists[0]))
    ]


def _run(fn: Any, arguments: Any, /, **operands: Tensor) -> Tensor:
    args, kwargs = tree_map_only(_Operand, lambda operand: operands[operand.name], arguments)
    # A foreach op returns a list, or nothing if it works in place.
    return tensors_among((fn(*args, **kwargs), args))[0]


def _copy(source: Tensor) -> Tensor:
    return source


def _can_sample(tensor: Tensor) -> bool:
    local = local_shard(tensor)
    return is_plain(local) and local.numel() > 0 and not (local.is_floating_point() and local.element_size() < 2)


def _needs_only_local_shards(operands: list[Tensor]) -> bool:
    """Returns whether an elementwise op finds all that it needs on this rank. That is always so without DTensors."""
    splits = set()
    for tensor in operands:
        placements = getattr(tensor, "placements", ())
        if is_partial(tensor):
            return False
        if not all(placement.is_replicate() for placement in placements):
            splits.add((placements, tensor.dim()))
    return len(splits) <= 1


def _is_same_memory(left: Tensor, right: Tensor) -> bool:
    left, right = local_shard(left), local_shard(right)
    same_start = left.untyped_storage() is right.untyped_storage() and left.storage_offset() == right.storage_offset()
    return bool(same_start) and left.numel() == right.numel()


def _sample_operands(fn: Any, args: Any, kwargs: dict[str, Any]) -> SampledOp | None:
    """Starts to note an op, or returns None if samples would not show what it does."""
    kind, name = op_kind(fn), public_name(fn)
    arguments = args, {key: value for key, value in kwargs.items() if key != "out"}
    tensors = tensors_among(arguments)
    if kind is OpKind.COPY:
        tensors = [tensors[base_name(fn) == "copy"]]
    elif kind is not OpKind.ELEMENTWISE or (name in ELEMENTWISE_ON_PAIRS and len(tensors) < 2):
        return None
    if not (all(map(_can_sample, tensors)) and _needs_only_local_shards(tensors_among((args, kwargs)))):
        return None
    shards = [local_shard(tensor).detach() for tensor in tensors]
    try:
        shape = torch.broadcast_shapes(*(shard.shape for shard in shards))
    except RuntimeError:  # One is a whole DTensor, and another a shard.
        return None
    samples = [sample(shard.expand(shape) if shard.dim() else shard) for shard in shards]
    expected = shards[0].expand(shape)
    if kind is OpKind.COPY:
        return SampledOp(name, _copy, {"source": samples[0]}, expected, True, None)
    operands = {f"operand_{number}": values for number, values in enumerate(samples)}
    names = iter(operands)
    arguments = tree_map_only(Tensor, lambda _: _Operand(next(names)), arguments)
    return SampledOp(name, partial(_run, fn, arguments), operands, expected, False, None)


class StepTrace:
    """Receives the torch calls of one step. A call concerns the parameter from which one of its operands derives."""

    def __init__(self, context: AuditContext) -> None:
        self.context = context
        self.params: dict[Tensor, ParamTrace] = {}
        # This gives the parameter by storage and then by offset, since many gradients may lie in one buffer.
        self._owners = WeakIdKeyDictionary()

    def follow(self, param: Tensor, related: Iterable[Tensor]) -> ParamTrace:
        for tensor in (param, *related):
            self._adopt(tensor, param)
        return self.params.setdefault(param, ParamTrace())

    def _adopt(self, tensor: Tensor, param: Tensor) -> None:
        local = local_shard(tensor)
        # A single number, such as the norm of all gradients, may go on to be used for every other parameter.
        if is_plain(local) and (tensor.numel() > 1) == (param.numel() > 1):
            self._owners.setdefault(local.untyped_storage(), {})[local.storage_offset()] = param

    def _owner(self, tensors: list[Tensor]) -> Tensor | None:
        largest = max((tensor.numel() for tensor in tensors), default=0)
        for local in (local_shard(tensor) for tensor in tensors if tensor.numel() > 1 or largest == 1):
            owners = self._owners.get(local.untyped_storage(), {}) if is_plain(local) else {}
            if (param := owners.get(local.storage_offset())) is not None:
                return param
        return None

    def call(self, fn: Any, args: Any, kwargs: dict[str, Any], record_whole: Callable[[], Any]) -> Any:
        """Makes one call of the step. `record_whole` makes it too, and has it judged as a call of its own."""
        kind = op_kind(fn)
        if kind is OpKind.RANDOM:
            for trace in self.params.values():
                trace.draws = True
        if kind in (OpKind.RANDOM, OpKind.UNWATCHED):
            return fn(*args, **kwargs)
        parts = self.context.guarded(self._before_call)(fn, args, kwargs)
        if not parts:
            return fn(*args, **kwargs)
        is_whole = kind is not OpKind.VIEW and any(part.op is None for part in parts)
        result = record_whole() if is_whole else fn(*args, **kwargs)
        self.context.guarded(self._after_call)(fn, parts, result)
        return result

    def _before_call(self, fn: Any, args: Any, kwargs: dict[str, Any]) -> list[_Part]:
        parts = []
        for place, (own_args, own_kwargs) in enumerate(_split(fn, args, kwargs)):
            tensors = tensors_among((own_args, own_kwargs))
            if (param := self._owner(tensors)) is None:
                continue
            trace, name = self.params[param], public_name(fn)
            if len(trace.ops) >= MOST_OPS:
                trace.missed_ops.add(f"what follows its first {MOST_OPS} ops")
                continue
            destination = tensors[0] if name.endswith("_") else next(iter(tensors_among(own_kwargs.get("out"))), None)
            op = _sample_operands(fn, own_args, own_kwargs)
            if op and destination is not None and _can_sample(destination) and _is_same_memory(destination, param):
                op = op._replace(overwritten=sample(destination))
            if op is None and op_kind(fn) is not OpKind.VIEW:
                trace.other_ops.add(name)
            parts.append(_Part(param, place, destination, op))
        return parts

    def _after_call(self, fn: Any, parts: list[_Part], returned: Any) -> None:
        is_foreach = public_name(fn).startswith(FOREACH)
        for param, place, destination, op in parts:
            if destination is not None:
                results = [destination]
            else:
                results = tensors_among(returned[place] if is_foreach else returned)
            for result in results:
                self._adopt(result, param)
            if op and results and results[0].is_floating_point():
                self._add(self.params[param], op, results[0])

    @staticmethod
    def _add(trace: ParamTrace, op: SampledOp, result: Tensor) -> None:
        local, expected = local_shard(result), op.result
        # A copy between devices may still be under way.
        is_elsewhere = op.is_copy and local.device != expected.device
        if is_elsewhere or local.shape != expected.shape or not _can_sample(result):
            trace.missed_ops.add(op.name)
        elif not (op.is_copy and _is_same_memory(local, expected)):
            trace.ops.append(op._replace(result=sample(local)))
