"""The structure of an autograd graph, kept without its nodes, and the line of the program that made each node."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Container, Iterable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradlint.call.source_location import Location
from gradlint.torch_private import leaf_of, sequence_number


class Place(NamedTuple):
    """The call that made a node. Of a node that no checked step has seen, only the op is known."""

    op: str
    dtype: str = ""
    location: Location = Location()

    def __str__(self) -> str:
        module, source = self.location
        return self.op + (f" in {module}" if module else "") + (f" at {source}" if source else "")


_MADE_BY = "gradlint call"


def mark_nodes(nodes: Iterable[Any], place: Place) -> None:
    """Notes on these nodes which recorded call made them."""
    for node in nodes:
        node.metadata.setdefault(_MADE_BY, place)


# This leads to a node from the node that uses its result, or from the roots if that is None, by this slot.
Hop = tuple[int | None, int]


def _search(roots: Sequence[Tensor], most: int) -> dict[Any, tuple[Any, int]]:
    """Returns up to `most` nodes, the nearest to the roots first, each with the node and slot that led to it."""
    found: dict[Any, tuple[Any, int]] = {}
    waiting: deque[tuple[Any, Any, int]] = deque((root.grad_fn, None, slot) for slot, root in enumerate(roots))
    while waiting and len(found) < most:
        node, user, slot = waiting.popleft()
        if node is not None and node not in found:
            found[node] = user, slot
            waiting.extend((given, node, slot) for slot, (given, _) in enumerate(node.next_functions))
    return found


def _shared_length(ours: Iterable[Any], theirs: Iterable[Any]) -> int:
    return sum(takewhile(bool, (one == other for one, other in zip(ours, theirs, strict=False))))


class Outline:
    """Nodes go by their index, which is their order in the forward pass. The leaves come first."""

    def __init__(self, nodes: Sequence[Any], found: dict[Any, tuple[Any, int]], is_whole: bool) -> None:
        index = {node: position for position, node in enumerate(nodes)}
        self.is_whole = is_whole
        self.names: list[str] = [type(node).__name__ for node in nodes]
        edges = [[given for given, _ in node.next_functions] for node in nodes]
        self.inputs = [[index[given] for given in each if given in index] for each in edges]
        # These nodes were also given a tensor that needs no gradient.
        self.given_constants = {position for position, each in enumerate(edges) if None in each}
        self.hops: dict[int, Hop] = {index[node]: (index.get(user), slot) for node, (user, slot) in found.items()}
        self.roots = [position for position, (user, _) in self.hops.items() if user is None]
        # This maps the node of each weight to the weight's id.
        self.weights = {index[node]: id(leaf) for node in nodes if isinstance(leaf := leaf_of(node), nn.Parameter)}
        self.places: dict[int, Place] = {}

    @classmethod
    def of(cls, roots: Sequence[Tensor], most: int) -> tuple[Outline, list[Any]]:
        """Returns the outline of the `most` nodes that are nearest to the roots, and those nodes by their index."""
        found = _search(roots, most)
        nodes = sorted(found, key=lambda node: -1 if leaf_of(node) is not None else sequence_number(node))
        return cls(nodes, found, len(found) < most), nodes

    def note_places(self, nodes: Sequence[Any]) -> None:
        self.places = {index: place for index, node in enumerate(nodes) if (place := node.metadata.get(_MADE_BY))}

    def is_leaf(self, index: int) -> bool:
        return self.names[index] == "AccumulateGrad"

    def key(self, index: int) -> tuple[str, int]:
        """Returns what a node has in common with the same node in another outline of the same graph."""
        return self.names[index], index

    def _signature(self) -> dict[int, tuple[Any, ...]]:
        """Returns the name of each op's node, followed by the ids of the weights that it was given."""
        return {
            index: (name, *(self.weights[given] for given in self.inputs[index] if given in self.weights))
            for index, name in enumerate(self.names)
            if not self.is_leaf(index)
        }

    def places_from(self, checked: Outline) -> dict[int, Place]:
        """Returns the places of the nodes that begin or end this graph just as they do that of a checked step."""
        ours, theirs = self._signature(), checked._signature()
        pairs: list[tuple[int, int]] = []
        for our_order, their_order in ((list(ours), list(theirs)), (list(ours)[::-1], list(theirs)[::-1])):
            length = _shared_length(map(ours.get, our_order), map(theirs.get, their_order))
            # A few like ops at one end may be other code. They are the same code if they use the same weight.
            if length == len(ours) == len(theirs) or any(len(ours[index]) > 1 for index in our_order[:length]):
                pairs += zip(our_order[:length], their_order, strict=False)
        return {index: checked.places[other] for index, other in pairs if other in checked.places}

    def place(self, index: int) -> Place:
        words = re.findall(r"[A-Z]?[^A-Z]+|[A-Z]", re.sub(r"Backward\d*$", "", self.names[index]))
        return self.places.get(index) or Place("_".join(words).lower())

    def behind(self, starts: Iterable[int], until: Container[int] = ()) -> set[int]:
        """Returns these nodes, and all that they were computed from. The search does not pass a node in `until`."""
        found = set(starts)
        waiting = list(found)
        while waiting:
            if (index := waiting.pop()) not in until:
                new = set(self.inputs[index]) - found
                found |= new
                waiting += new
        return found

    def ahead(self, starts: Iterable[int]) -> set[int]:
        """Returns these nodes, and all that were computed from them."""
        found = set(starts)
        for index, inputs in enumerate(self.inputs):
            if not found.isdisjoint(inputs):
                found.add(index)
        return found
