"""Samples tensors when the forward pass saves them and when the backward pass reads them, and notes any change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.capture.sampling import sample
from gradlint.audit.dataflow.events import Op
from gradlint.audit.dataflow.values import ValueFlow, joined, leaves_torch, memory_of
from gradlint.audit.dataflow.weights import readable
from gradlint.call.source_location import Line, own_line
from gradlint.device.backends import backend_of
from gradlint.op_rules.dataflow import SAVED_BUT_UNREAD
from gradlint.torch_private import current_node, has_saved_tensor_hooks, saved_tensors

_SAMPLE = 512


class Change(NamedTuple):
    """The backward pass read other values than the forward pass had, by this share of their size."""

    size: float
    is_recomputed: bool
    # This is the line of the checkpoint, or of the op that saved the tensor.
    line: Line
    written_at: Line | None
    weights: int


def _sample(tensor: Tensor | None) -> Tensor | None:
    """On a lazy device each read would run all that came before, so there nothing is sampled."""
    values = readable(tensor)
    return None if values is None or backend_of(values.device).is_lazy else sample(values, _SAMPLE)


def _difference(before: Tensor | None, now: Tensor | None) -> float:
    if before is None or now is None or (before.shape, before.dtype) != (now.shape, now.dtype) or before.equal(now):
        return 0.0
    before, now = (tensor.double().nan_to_num(0.0, 0.0, 0.0) for tensor in (before, now))
    size = float(max(before.norm(), now.norm()))
    return float((now - before).norm()) / size if size else 0.0


@dataclass
class Checkpoint:
    """One call of a checkpoint, with samples of what its first forward pass made, in order."""

    line: Line
    samples: list[Tensor | None] = field(default_factory=list)
    memories: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    weights: int = 0


class SavedTensors:
    """`in_backward` wraps a hook for an autograd node."""

    def __init__(self, values: ValueFlow, in_backward: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self._values, self._before_node = values, in_backward(self._compare)
        # These belong to the backward pass that is running, or that has just ended.
        self.changes: list[Change] = []
        self.compared = 0
        # This has the storages of the saved tensors, each with the line that last wrote to it or handed it to NumPy.
        self._written = WeakIdKeyDictionary()
        # These storages hold results of ops that need no gradient, such as noise.
        self._results = WeakIdKeyDictionary()

    def follow(self, op: Op) -> None:
        self._results.update({memory_of(tensor): None for tensor in op.outputs if not tensor.requires_grad})
        written = op.outputs if op.is_in_place else op.inputs[:1] if op.name == "data=" or leaves_torch(op) else ()
        for memory in map(memory_of, written):
            if memory in self._written or op.name == "data=":
                self._written[memory] = own_line()
        # Under a checkpoint or an offload, reading a saved tensor would run the program's own code.
        if not op.nodes or (op.call and op.call.kind not in ("torch", "function")) or has_saved_tensor_hooks():
            return
        line = None
        for node in op.nodes:
            if saved := {name: t for name, t in saved_tensors(node).items() if name not in SAVED_BUT_UNREAD}:
                line, weights = line or own_line(), joined(map(self._values.flow_of, op.inputs)).weights
                self._written.update(dict.fromkeys(map(memory_of, saved.values())))
                samples = {name: _sample(tensor) for name, tensor in saved.items()}
                node.register_prehook(partial(self._before_node, samples, line, weights))

    def _compare(self, samples: dict[str, Tensor | None], line: Line, weights: int, gradients: Any) -> None:
        for name, tensor in saved_tensors(current_node()).items():
            self.compared += samples.get(name) is not None
            if size := _difference(samples.get(name), _sample(tensor)):
                self.changes.append(Change(size, False, line, self._written.get(memory_of(tensor)), weights))

    def first_computed(self, checkpoint: Checkpoint, tensors: Sequence[Tensor], is_result: bool = False) -> None:
        """Takes what a checkpoint saves, or with `is_result` what its block returns."""
        for tensor in tensors:
            checkpoint.weights |= self._values.flow_of(tensor).weights
            checkpoint.memories[memory_of(tensor)] = None
            values = _sample(tensor)
            is_mask = values is not None and len(values.unique()) == 2 and not values.all()
            # Whatever else a kernel saves may be a seed, or a workspace of which it wrote only a part.
            is_known = is_result or tensor.requires_grad or memory_of(tensor) in self._results or is_mask
            checkpoint.samples.append(values if is_known else None)

    def recomputed(self, checkpoint: Checkpoint, position: int, tensors: Sequence[Tensor]) -> None:
        for before, tensor in zip(checkpoint.samples[position:], tensors, strict=False):
            # A batch norm's running statistics are the same tensor both times, and have moved on.
            if tensor.requires_grad or memory_of(tensor) not in checkpoint.memories:
                self.compared += before is not None
                if size := _difference(before, _sample(tensor)):
                    self.changes.append(Change(size, True, checkpoint.line, None, checkpoint.weights))
