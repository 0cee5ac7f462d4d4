"""Follows the autograd graph from the loss to each weight, to learn which calls its gradient depends on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.torch_private import leaf_of

# The key in a node's metadata for the place of the call that made it.
PLACE = "gradlint place"
# A set of places is held as the bits of an int, and this one has them all.
_EVERY_PLACE = -1


@dataclass
class _Weight:
    elements: int
    places: int = 0


class WeightPaths:
    def __init__(self) -> None:
        self._bits: dict[Hashable, int] = {}
        self._by_parameter = WeakIdKeyDictionary()
        # This outlives the parameters, which may be gone by the time of the report.
        self._weights: list[_Weight] = []

    def _weight(self, parameter: nn.Parameter) -> _Weight:
        if parameter not in self._by_parameter:
            self._weights.append(_Weight(parameter.numel()))
            self._by_parameter[parameter] = self._weights[-1]
        return self._by_parameter[parameter]

    def _place_bits(self, node: Any) -> int:
        # A reentrant checkpoint hides its calls from this graph, so any of them may lie behind it.
        if "checkpoint" in node.name().lower():
            return _EVERY_PLACE
        place = node.metadata.get(PLACE)
        return 0 if place is None else self._bits.setdefault(place, 1 << len(self._bits))

    def follow(self, nodes: Collection[Any]) -> None:
        """Takes all the nodes of one backward pass, and notes the places between its roots and each weight."""
        waiting_for = Counter(following for node in nodes for following, _ in node.next_functions)
        ready, places = [node for node in nodes if not waiting_for[node]], dict.fromkeys(nodes, 0)
        while ready:
            node = ready.pop()
            if isinstance(leaf := leaf_of(node), nn.Parameter):
                self._weight(leaf).places |= places[node]
            passed_on = places[node] | self._place_bits(node)
            for following, _ in node.next_functions:
                if following in places:
                    places[following] |= passed_on
                    waiting_for[following] -= 1
                    if not waiting_for[following]:
                        ready.append(following)

    def note_hidden(self, parameter: nn.Parameter) -> None:
        """Counts a new weight whose path was not followed: under a reentrant checkpoint, or between checked steps."""
        if parameter not in self._by_parameter:
            self._weight(parameter).places = _EVERY_PLACE

    def counts(self, unjudged: Collection[Hashable]) -> tuple[int, int]:
        """Returns the number of trainable elements, and of those that have none of these places on their path."""
        bits = sum(self._bits.setdefault(place, 1 << len(self._bits)) for place in set(unjudged))
        judged = sum(weight.elements for weight in self._weights if not weight.places & bits)
        return sum(weight.elements for weight in self._weights), judged
