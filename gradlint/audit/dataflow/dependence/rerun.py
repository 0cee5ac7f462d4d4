"""Runs a taped forward pass again, with a graph that leads to its data and not to its weights.

The program's own graph is left alone, so none of its hooks, checkpoints or compiled code runs an extra time.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradlint.audit.capture.tensors import has_memory, is_plain
from gradlint.audit.dataflow.dependence.tape import Entry, Value
from gradlint.audit.opaque.judge import guarded
from gradlint.call.isolation import isolated
from gradlint.call.python_state import PythonState
from gradlint.call.rollback import Rollback
from gradlint.call.source_location import Line
from gradlint.call.tensors import device_of, tensors_among
from gradlint.errors import Unsupported
from gradlint.op_rules.dataflow import is_loss
from gradlint.op_rules.names import public_name
from gradlint.torch_private import eagerly

# A gradient under this share of the largest in its tensor is rounding, such as a convolution by FFT leaves.
NOISE = 1e-4
# For each axis of a tensor, these are the indices at which its gradient is not zero.
Footprint = list[set[int]]


def footprint(gradient: Tensor) -> Footprint:
    size = gradient.detach().abs()
    reached = (size > NOISE * size.max()).cpu() if size.numel() else size.bool().cpu()
    rows = (reached.movedim(axis, 0).reshape(length, -1) for axis, length in enumerate(reached.shape) if size.numel())
    return [set(each.any(1).nonzero().flatten().tolist()) for each in rows]


@dataclass(eq=False)
class Activation:
    shape: torch.Size
    # A traced backward pass adds to this, with its number as the key.
    footprints: dict[int, Footprint]


class Link(NamedTuple):
    """One op of the rerun, with those of its tensors that depend on the data."""

    name: str
    line: Line
    inputs: list[Activation]
    outputs: list[Activation]


class Source(NamedTuple):
    """A first activation: the data itself, or the embedding of these token ids."""

    tensor: Tensor
    ids: Tensor | None


class Prediction(NamedTuple):
    tensor: Tensor
    labels: Tensor | None = None
    ignored_label: int = -100


def _batch_norm_with_constant_statistics(input: Tensor, *args: Any, **options: Any) -> Tensor:
    values = input.detach().float().transpose(0, 1).flatten(1)
    mean, variance = values.mean(1), values.var(1, correction=0)
    weight, bias = (None if options.get(name) is None else options[name].float() for name in ("weight", "bias"))
    return F.batch_norm(input.float(), mean, variance, weight, bias, eps=options["eps"]).to(input.dtype)


class Rerun(TorchFunctionMode):
    """It sees the ops inside a compiled graph too, since that is run eagerly."""

    def __init__(self) -> None:
        super().__init__()
        self.sources: list[Source] = []
        self.predictions: list[Prediction] = []
        # A `gather` may pick the labels' log-probabilities, or may be no loss at all.
        self.gathers: list[Prediction] = []
        # This stands for a prediction where the loss is written by hand.
        self.last_layer: Prediction | None = None
        self.links: list[Link] = []
        self._activations: dict[tuple[Any, int], Activation] = {}
        self._weights: set[int] = set()
        self._traced_pass: int | None = None

    def gradient(self, prediction: Tensor, grad_output: Tensor, source: Tensor, trace_as: int | None = None) -> Tensor:
        """With `trace_as`, every activation on the way gets a footprint under that number.

        Raises Unsupported if the gradient is not finite, since a NaN spreads through masks and zeros alike.
        """
        self._traced_pass = trace_as
        (found,) = torch.autograd.grad(prediction, source, grad_output, retain_graph=True, allow_unused=True)
        if found is None:
            return torch.zeros_like(source)
        if not found.float().norm().isfinite():
            raise Unsupported("its gradient is not finite with the weights as they are now")
        return found

    def release(self) -> None:
        """Lets go of the graph. Its hooks hold this object, in a cycle that Python's collector cannot see."""
        self.sources, self.predictions, self.gathers, self.last_layer, self._activations = [], [], [], None, {}

    def _activation(self, tensor: Tensor) -> Activation:
        key = (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else (None, id(tensor))
        if key not in self._activations:
            self._activations[key] = Activation(tensor.shape, {})
            tensor.register_hook(partial(self._trace, self._activations[key]))
        return self._activations[key]

    def _trace(self, activation: Activation, gradient: Tensor | None) -> None:
        if self._traced_pass is not None and gradient is not None:
            activation.footprints[self._traced_pass] = footprint(gradient)

    def _linked(self, name: str, run: Any, given: list[Tensor]) -> Any:
        inputs = [self._activation(tensor) for tensor in given if tensor.requires_grad]
        result = run()
        outputs = [self._activation(tensor) for tensor in tensors_among(result) if tensor.requires_grad]
        if inputs and outputs:
            self.links.append(Link(name, self._line, inputs, outputs))
        return result

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, public_name(fn)
        given = tensors_among((args, kwargs))
        if not (given and torch.is_grad_enabled()):
            return fn(*args, **kwargs)
        if fn is F.embedding and not args[1].requires_grad:
            embedded = F.embedding(args[0], args[1]).requires_grad_()
            self.sources.append(Source(embedded, args[0]))
            return self._linked(name, embedded.clone, [embedded])
        # Samples meet here by design, and what follows is still examined.
        if fn is F.batch_norm and kwargs["training"]:
            fn = _batch_norm_with_constant_statistics
        if given[0].requires_grad and given[0].numel() > 1 and (is_loss(name) or name == "gather"):
            labels = next((tensor for tensor in given[1:2] if tensor.dtype == torch.int64), None)
            ignored = kwargs.get("ignore_index", -100)
            (self.gathers if name == "gather" else self.predictions).append(Prediction(given[0], labels, ignored))
        result = self._linked(name, partial(fn, *args, **kwargs), given)
        outputs = [tensor for tensor in tensors_among(result) if tensor.requires_grad]
        if outputs and outputs[0].numel() > 1 and any(id(tensor) in self._weights for tensor in given):
            self.last_layer = Prediction(outputs[0])
        # A statistic of a whole tensor, such as the scale of a quantiser, links all its elements by design.
        return result.detach() if isinstance(result, Tensor) and result.requires_grad and not result.dim() else result

    def _copy(self, tensor: Tensor, is_data: bool, is_at_risk: bool) -> Tensor:
        if not ((is_plain(tensor) or tensor.is_complex()) and has_memory(tensor)):
            raise Unsupported("its weights are sharded or freed, or it takes a sparse or subclassed tensor")
        is_weight = isinstance(tensor, nn.Parameter)
        copied = tensor.data if is_weight and not is_at_risk else tensor.detach().clone()
        if is_weight:
            self._weights.add(id(copied))
        if is_data:
            self.sources.append(Source(copied.requires_grad_(), None))
            return copied.clone()
        return copied

    def run(self, entries: list[Entry]) -> None:
        data = _data_of(entries)
        uses = Counter(value.entry for entry in entries for value in entry.inputs.values())
        results: dict[Entry, list[Tensor]] = {}
        copies: dict[tuple[int, bool], Tensor] = {}
        for entry in entries:
            call, self._line, tensors = entry.call, entry.line, {}
            # No op shows what native code writes.
            is_at_risk = call.kind not in ("torch", "compiled")
            for name, value in entry.inputs.items():
                if value.entry:
                    tensors[name] = results[value.entry][value.position]
                    continue
                assert value.outside is not None
                key = id(value.outside), is_at_risk and isinstance(value.outside, nn.Parameter)
                if key not in copies:
                    copies[key] = self._copy(value.outside, value.outside is data, is_at_risk)
                tensors[name] = copies[key]
            results[entry] = tensors_among(self._run_entry(entry, tensors))
            for value in entry.inputs.values():
                uses[value.entry] -= 1
                if value.entry and not uses[value.entry]:
                    del results[value.entry]

    def _run_entry(self, entry: Entry, tensors: dict[str, Tensor]) -> Any:
        call = entry.call
        autocast = (
            torch.autocast(call.device.type, call.autocast, cache_enabled=False) if call.autocast else ExitStack()
        )
        with autocast:
            if call.kind in ("torch", "compiled"):
                with self:
                    return call.with_tensors(tensors)
            return self._linked(call.name, partial(call.with_tensors, tensors), list(tensors.values()))


def _data_of(entries: list[Entry]) -> Tensor | None:
    """Returns the largest tensor of real numbers that goes into a layer, as it was before any rearrangement."""
    found: list[Value] = []
    for entry in entries:
        values = list(entry.inputs.values())
        # A layer takes its input first. A compiled graph may take weights before it.
        if any(value.has_weights for value in values):
            data = [value for value in values if not value.has_weights] if entry.call.kind == "compiled" else values
            found += [value.origin for value in data[:1]]
    tensors = [value.outside for value in found if value.outside is not None and not value.has_weights]
    return max((t for t in tensors if t.is_floating_point() and t.dim() > 1), key=Tensor.numel, default=None)


@contextmanager
def run_again(entries: list[Entry], memory: int) -> Iterator[Rerun]:
    """Backward passes may be made inside this block. Raises Unsupported or Refused if the pass must not run again."""
    for entry in entries:
        if entry.call.obstacle or entry.call.is_sharded:
            why = entry.call.obstacle or "it takes a DTensor"
            raise Unsupported(f"{entry.call.name} at {entry.line} cannot be run again, since {why}")
    if sum(entry.added_bytes for entry in entries) > memory:
        raise Unsupported("it would keep activations that training does not, past the memory limit (--memory)")
    outside = [value.outside for entry in entries for value in entry.inputs.values() if value.outside is not None]
    # One guard for each Function puts back whatever that changes, however often it is called.
    opaque = {entry.call.owner: entry.call for entry in entries if entry.call.kind not in ("torch", "compiled")}
    with ExitStack() as stack:
        stack.enter_context(isolated(device_of(outside)))
        for call in opaque.values():
            stack.enter_context(guarded(call))
        rerun = Rerun()
        stack.callback(rerun.release)
        # The weights are not copied, and a forward pass may write to one, as to a codebook that follows an average.
        with torch.enable_grad(), eagerly(), Rollback(PythonState([], []), (), in_all_code=True).active():
            rerun.run(entries)
        yield rerun
