"""Finds where gradients enter and leave the autograd nodes of one call, and listens there.

The hooks see what this call alone produced, before the engine adds other calls' gradients to it.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradlint.call.replay import Named
from gradlint.errors import Unsupported
from gradlint.torch_private import next_sequence_number, sequence_number, view_base

# A node's token and one of its slots, or for a leaf, None and the tensor's id.
Edge = tuple[int | None, int]
_tokens = count()


def _token(node: Any) -> int:
    """Unlike a sequence number, it is unique across threads: an accelerator's own thread reruns a checkpoint."""
    return int(node.metadata.setdefault("gradlint", next(_tokens)))


class Port(NamedTuple):
    name: str
    edge: Edge
    # For a view whose gradient travels as its base's: the base's shape and strides, then its own and its offset.
    window: tuple[Any, ...] | None = None

    def gradient(self, passing: Tensor | None) -> Tensor | None:
        if passing is None or self.window is None:
            return passing
        base_shape, base_stride, shape, stride, offset = self.window
        if passing.stride() != base_stride:
            passing = passing.new_empty_strided(base_shape, base_stride).copy_(passing)
        return passing.as_strided(shape, stride, passing.storage_offset() + offset)


def _port(name: str, tensor: Tensor, base: Tensor | None) -> Port:
    owner = tensor if base is None else base
    edge = (None, id(owner)) if owner.grad_fn is None else (_token(owner.grad_fn), owner.output_nr)
    if base is None:
        return Port(name, edge)
    offset = tensor.storage_offset() - base.storage_offset()
    return Port(name, edge, (base.shape, base.stride(), tensor.shape, tensor.stride(), offset))


def _edge(node: Any, slot: int) -> Edge:
    return (None, id(node.variable)) if is_leaf(node) else (_token(node), slot)


def is_leaf(node: Any) -> bool:
    return type(node).__name__ == "AccumulateGrad"


class Wiring:
    """Made before the call, which may move a tensor that it changes to another node. It keeps no node alive."""

    def __init__(self, tensors: Named, target: str | None, autocast: bool) -> None:
        self._target, self._autocast = target, autocast
        # Changing a view in place rewrites the history of its base.
        ports = (_port(n, t, view_base(t) if n == target else None) for n, t in tensors.items() if t.requires_grad)
        self._candidates = {port.edge: port for port in ports}
        self._given = {token for token, _ in self._candidates}
        self._first = next_sequence_number()
        self.inputs: dict[str, Port] = {}
        self.outputs: dict[str, Port] = {}
        # For each input, how many parts its gradient comes in.
        self.parts: Counter[str] = Counter()

    def _own(self, node: Any) -> bool:
        """An input that another thread made may have any number."""
        new = node is not None and not is_leaf(node) and self._first <= sequence_number(node) < next_sequence_number()
        return new and _token(node) not in self._given

    def _input(self, node: Any, slot: int) -> Port | None:
        port = self._candidates.get(_edge(node, slot))
        if port is None and self._autocast and node.name() == "ToCopyBackward0":
            # Autocast casts a weight once for all its uses, so beyond the cast their gradients are mixed.
            source = node.next_functions[0]
            return self._candidates.get(_edge(*source)) if is_leaf(source[0]) else None
        return port

    def _roots(self, outputs: Named, custom: Any) -> dict[Any, list[Port]]:
        if custom is not None:
            # Its slots are the places in the tuple that it returns.
            slots = {name: re.fullmatch(r"output(?:\[(\d+)\])?", name) for name in outputs}
            self.outputs = {n: Port(n, (_token(custom), int(slot[1] or 0))) for n, slot in slots.items() if slot}
            return {custom: list(self.outputs.values())}
        roots = defaultdict(list)
        for name, output in outputs.items():
            base = view_base(output)
            # An in-place activation on such a view would bypass the view's own node.
            whole = base is not None and base.numel() == output.numel()
            if base is not None and not (self._target or (whole and self._own(base.grad_fn))):
                base = None
            node = (output if base is None else base).grad_fn
            if self._own(node):
                self.outputs[name] = _port(name, output, base)
                roots[node].append(self.outputs[name])
        return roots

    def listen(
        self,
        outputs: Named,
        custom: Any,
        entering: Callable[[dict[str, Tensor | None]], None],
        leaving: Callable[[list[tuple[str, Tensor | None]]], None],
    ) -> None:
        """`entering` gets gradients of outputs, and `leaving`, once for each exit, parts of gradients of inputs."""
        roots = self._roots(outputs, custom)
        entrances = {port.edge for port in self.outputs.values()}
        entangled = len(entrances) < len(self.outputs)
        exits: dict[Any, list[tuple[int, Port]]] = defaultdict(list)
        nodes, seen = list(roots), set(roots)
        while nodes:
            node = nodes.pop()
            for index, (following, slot) in enumerate(node.next_functions):
                if following is None:
                    continue
                if port := self._input(following, slot):
                    exits[node].append((index, port))
                    self.inputs[port.name] = port
                    self.parts[port.name] += 1
                elif self._own(following):
                    entangled |= _edge(following, slot) in entrances
                    if following not in seen:
                        seen.add(following)
                        nodes.append(following)
        if entangled:
            raise Unsupported("one of its outputs feeds another, so their gradients cannot be told apart")
        for node, ports in roots.items():
            node.register_prehook(partial(_enter, entering, ports))
        for node, indexed in exits.items():
            node.register_hook(partial(_leave, leaving, indexed))


# Inside a compiled training step, the compiler would take these hooks for the program's own code.
@torch.compiler.disable
def _enter(listener: Any, ports: list[Port], gradients: Any) -> None:
    listener({port.name: port.gradient(gradients[port.edge[1]]) for port in ports})


@torch.compiler.disable
def _leave(listener: Any, ports: list[tuple[int, Port]], gradients: Any, _: Any) -> None:
    listener([(port.name, port.gradient(gradients[index])) for index, port in ports])
