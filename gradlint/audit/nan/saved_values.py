"""Measures some of the tensors that an autograd graph has saved, just before its backward pass frees them.

On the host, a loss is read at once, and if it is not finite every saved tensor is measured. A gradient that is not
finite shows too late for that, and on an accelerator so does a loss. So a few small tensors are measured on every pass.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradlint.audit.nan.outline import Outline
from gradlint.audit.nan.readings import Readings, is_measurable, peaks, sample_norms, spread
from gradlint.call.replay import MOST_NODES
from gradlint.call.tensors import node_of
from gradlint.op_rules.domains import DOMAIN_OF_NODE, SAVED_DATA, SAVED_MEANS, SAVED_RECIPROCALS
from gradlint.torch_private import leaf_of, saved_names, saved_value

# On every pass, so many ops are held to their domains, and so many results and targets are measured.
MOST_DOMAINS, MOST_RESULTS, MOST_TARGETS = 12, 32, 2
# Each of those tensors has at most this many elements.
SMALL = 1 << 18
# From one round to the next, so many graphs are outlined whole. Of any other, only the nodes near the loss are.
MOST_OUTLINES, NEAR_LOSS = 8, 32
_MOST_KEPT = 32


class Saved(NamedTuple):
    """A tensor that the node `holder` saves under `name`. It shows whether the result of the node `about` is finite."""

    holder: int
    name: str
    about: int


class Plan(NamedTuple):
    """What to measure in the graphs that have one outline."""

    outline: Outline
    # These are nodes of ops that have a domain.
    domains: list[int]
    results: list[Saved]
    # These need no gradient, so no node made them.
    data: list[Saved]
    # These are the nodes on the way from the roots to all of the above, in the order in which they are reached.
    route: list[int]


class SavedValues:
    """What was measured in the graph of one pass."""

    def __init__(self, outline: Outline, is_partial: bool) -> None:
        # With `is_partial`, only a few small tensors were measured.
        self.outline, self.is_partial = outline, is_partial
        # Each op has its margin, each result its largest magnitude, and data the largest norm of any sample.
        self.margins: Readings[int] = Readings()
        self.results: Readings[int] = Readings()
        self.data: Readings[Saved] = Readings()
        self.by_sample: dict[Saved, Tensor] = {}


class GraphReader:
    def __init__(self) -> None:
        self._plans: dict[Hashable, Plan] = {}
        self._outlines_left = MOST_OUTLINES
        # A recorded call has saved its tensors through hooks, as it does inside a checkpoint.
        self.has_seen_hooks = False
        # These are the latest outlines of checked steps, which know the place of each node.
        self._checked: list[Outline] = []

    def new_round(self) -> None:
        self._outlines_left = MOST_OUTLINES

    def locate(self, outline: Outline) -> None:
        """Gives the outline of an unchecked step the places of the checked one that is most like it."""
        if not outline.places:
            outline.places = max(map(outline.places_from, reversed(self._checked)), key=len, default={})

    def measure_all(self, roots: Sequence[Tensor]) -> SavedValues:
        outline, nodes = Outline.of(roots, MOST_NODES)
        results, data = self._saved_tensors(outline, nodes, is_small=False)
        domains = [index for index, name in enumerate(outline.names) if name in DOMAIN_OF_NODE]
        leaves = [Saved(index, "", index) for index in outline.weights]
        return self._measure(Plan(outline, domains, [*leaves, *results], data, []), dict(enumerate(nodes)), False)

    def measure_some(self, roots: Sequence[Tensor], size: int, is_recorded: bool, with_results: bool) -> SavedValues:
        """`size` counts the nodes made since the last pass. With the roots' names, it tells one graph from another."""
        key = size, *(type(root.grad_fn).__name__ for root in roots)
        plan = self._plans.get(key)
        nodes = self._follow(plan, roots) if plan and (plan.outline in self._checked or not is_recorded) else None
        if plan is None or nodes is None:
            is_whole = is_recorded or self._outlines_left > 0
            self._outlines_left -= not is_recorded
            outline, found = Outline.of(roots, MOST_NODES if is_whole else NEAR_LOSS)
            plan, nodes = self._plan(outline, found, with_results), dict(enumerate(found))
            if is_recorded:
                outline.note_places(found)
                self._checked = [*self._checked[1 - MOST_OUTLINES :], outline]
            if is_whole:
                self._plans = dict(list(self._plans.items())[1 - _MOST_KEPT :]) | {key: plan}
        return self._measure(plan, nodes, is_small=True)

    @staticmethod
    def _follow(plan: Plan, roots: Sequence[Tensor]) -> dict[int, Any] | None:
        """Returns the nodes on the plan's route, or None if this graph has others there."""
        nodes: dict[int, Any] = {}
        for index in plan.route:
            user, slot = plan.outline.hops[index]
            if user is None:
                node = roots[slot].grad_fn
            else:
                edges = nodes[user].next_functions
                node = edges[slot][0] if slot < len(edges) else None
            if type(node).__name__ != plan.outline.names[index]:
                return None
            nodes[index] = node
        return nodes

    def _domains_near_loss(self, outline: Outline, nodes: list[Any]) -> list[int]:
        """No one kind of op takes more than half of the turns, as the means of a model's norms otherwise would."""
        chosen: list[int] = []
        for index, name in reversed(list(enumerate(outline.names))):
            has_turn = (
                name in DOMAIN_OF_NODE and [outline.names[each] for each in chosen].count(name) < MOST_DOMAINS / 2
            )
            if has_turn and len(chosen) < MOST_DOMAINS and self._margin(nodes[index], is_small=True) is not None:
                chosen.append(index)
        return chosen

    def _plan(self, outline: Outline, nodes: list[Any], with_results: bool) -> Plan:
        domains = self._domains_near_loss(outline, nodes)
        results, data = self._saved_tensors(outline, nodes, is_small=True) if with_results else ([], [])
        results = spread(results, MOST_RESULTS)
        data = [saved for saved in data if saved.name == "target"][-MOST_TARGETS:]
        needed: set[int] = set()
        for wanted in (*domains, *(saved.holder for saved in (*results, *data))):
            user: int | None = wanted
            while user is not None and user not in needed:
                needed.add(user)
                user = outline.hops[user][0]
        return Plan(outline, domains, results, data, [index for index in outline.hops if index in needed])

    def _saved_tensors(self, outline: Outline, nodes: list[Any], is_small: bool) -> tuple[list[Saved], list[Saved]]:
        """Returns one saved tensor for each node whose result some tensor shows, and those that may be data."""
        index = {node: position for position, node in enumerate(nodes)}
        # These only cast or transpose a weight.
        of_weights = set(outline.weights)
        results: dict[int, Saved] = {}
        data = []
        for holder, node in enumerate(nodes):
            name, inputs = outline.names[holder], outline.inputs[holder]
            if len(inputs) == 1 and inputs[0] in of_weights and holder not in outline.given_constants:
                of_weights.add(holder)
            for saved_name, tensor in self._tensors_of(node, is_small):
                if saved_name == (SAVED_MEANS.get(name) or SAVED_RECIPROCALS.get(name)):
                    results[holder] = Saved(holder, saved_name, holder)
                elif (about := index.get(node_of(tensor))) is not None and about not in of_weights:
                    # A norm's result says more than its statistics, but is far larger.
                    if about not in results or not is_small:
                        results[about] = Saved(holder, saved_name, about)
                elif saved_name in SAVED_DATA and not (tensor.requires_grad or isinstance(tensor, nn.Parameter)):
                    data.append(Saved(holder, saved_name, holder))
        return [results[about] for about in sorted(results)], data

    def _tensors_of(self, node: Any, is_small: bool) -> Iterator[tuple[str, Tensor]]:
        for name in saved_names(node.__class__):
            if (tensor := self._tensor(node, name, is_small)) is not None:
                yield name, tensor

    def _tensor(self, node: Any, name: str, is_small: bool) -> Tensor | None:
        """A leaf's tensor has no name."""
        tensor: Any = saved_value(node, name, self.has_seen_hooks) if name else leaf_of(node)
        return tensor if is_measurable(tensor) and not (is_small and tensor.numel() > SMALL) else None

    def _margin(self, node: Any, is_small: bool) -> Tensor | float | None:
        domain = DOMAIN_OF_NODE[type(node).__name__]
        values = [saved_value(node, name, self.has_seen_hooks) for name in domain.saved]
        for value in values:
            is_count = type(value) is Tensor and not value.dim()
            if not (isinstance(value, int | float) or is_count or is_measurable(value)):
                return None
            if isinstance(value, Tensor) and (value.is_complex() or (is_small and value.numel() > SMALL)):
                return None
        return domain.margin(*(value.detach() if isinstance(value, Tensor) else value for value in values))

    def _measure(self, plan: Plan, nodes: dict[int, Any], is_small: bool) -> SavedValues:
        found = SavedValues(plan.outline, is_partial=is_small)
        margins = {index: self._margin(nodes[index], is_small) for index in plan.domains}
        if known := {index: margin for index, margin in margins.items() if margin is not None}:
            found.margins = Readings(list(known), list(known.values()))
        results = {}
        for holder, name, about in plan.results:
            if (tensor := self._tensor(nodes[holder], name, is_small)) is not None:
                is_reciprocal = SAVED_RECIPROCALS.get(plan.outline.names[holder]) == name
                results[about] = tensor.detach().log() if is_reciprocal else tensor
        if results:
            found.results = Readings(list(results), peaks(list(results.values())))
        for saved in plan.data:
            if (tensor := self._tensor(nodes[saved.holder], saved.name, is_small)) is not None:
                found.by_sample[saved] = sample_norms(tensor)
        if found.by_sample:
            found.data = Readings(list(found.by_sample), [each.amax() for each in found.by_sample.values()])
        return found
