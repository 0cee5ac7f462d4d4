"""Finds the autograd nodes in a backward pass that no recorded call made.

On a checked step such a node was made out of the hooks' sight, and is listed as unchecked. Between checked steps it
may belong to new code, such as an auxiliary loss, and then a check of a coming step is requested.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from gradlint.audit.coverage.call_site import IGNORED
from gradlint.audit.coverage.queue import CheckQueue
from gradlint.audit.coverage.weights import PLACE
from gradlint.call.replay import MOST_NODES, graph_nodes
from gradlint.call.tensors import node_of
from gradlint.report.wording import listed
from gradlint.torch_private import (
    is_bookkeeping_node,
    is_cast_node,
    leaf_of,
    next_sequence_number,
    sequence_number,
    view_base,
)

# Code is recognised by its links. A link is a node's name with the name of a node that it passes a gradient to, or
# with the id of a weight. A loop that runs for longer has no new links.
Link = tuple[str, str | int]

_OUT_OF_SIGHT = (
    "it was made out of sight: in TorchScript, another thread, torch.func, a second derivative or compiled code"
)
_RECORDED = "gradlint recorded"
# A graph of a familiar size is read on one pass in this many. It is a prime, so that alternating passes all get a turn.
READ_EVERY = 31
# These bound the links and sizes that are remembered, and the skips in the report.
MOST_KEPT, MOST_LISTED = 1024, 8


@dataclass
class _Sighting:
    """The steps on which an unseen link appeared, and what to tell a user who wants it checked."""

    first_step: int
    latest_step: int
    advice: str
    # It was in a pass that adds to `.grad`, and not only in one of `torch.autograd.grad`.
    is_accumulated: bool = False


def _links(node: Any) -> Iterable[Link]:
    name = node.name()
    for following, _ in node.next_functions:
        if following is not None:
            leaf = leaf_of(following)
            yield name, id(leaf) if isinstance(leaf, nn.Parameter) else following.name()


def grad_fns(values: Iterable[Any]) -> set[Any]:
    """Returns the autograd nodes of the tensors among these values, and of their bases."""
    tensors = [value for value in values if isinstance(value, Tensor) and value.requires_grad]
    return {node_of(t) for tensor in tensors for t in (tensor, view_base(tensor)) if t is not None} - {None}


def mark_recorded(
    nodes: Iterable[Any], input_nodes: Container[Any] = (), numbers: Container[int] = (), place: Hashable = None
) -> list[Any]:
    """Marks and returns these nodes of a recorded call, and those behind them whose sequence numbers are in `numbers`.

    It stops at `input_nodes`, because an input that another thread made may have any sequence number.
    """
    waiting, marked = list(nodes), []
    while waiting:
        node = waiting.pop()
        if node not in input_nodes and _RECORDED not in node.metadata:
            marked.append(node)
            node.metadata[_RECORDED] = True
            node.metadata.setdefault(PLACE, place)
            waiting += [own for own, _ in node.next_functions if own is not None and sequence_number(own) in numbers]
    return marked


class UnseenNodes:
    def __init__(self, queue: CheckQueue, ignored: Container[str] = ()) -> None:
        self.queue, self._ignored = queue, ignored
        # A compiled graph has run. A backward pass in this step has made a graph of its own.
        self.has_compiled_code = self.has_second_order = False
        # These are the sequence numbers at the start of this step and of the latest backward pass.
        self._step_start = self._pass_start = next_sequence_number()
        self._own_nodes, self._has_accumulated = 0, False
        # This is the size of the latest pass.
        self.size = 0
        self._known: set[Link] = set()
        self._unseen: dict[Link, _Sighting] = {}
        self._requested_steps: set[int] = set()
        # The size of a pass is the number of nodes made since the pass before. A size is familiar once a pass of that
        # size had nothing new. It is suspect if a later one did, since that code may run only now and then.
        self._familiar_sizes: set[int] = set()
        self._suspect_sizes: set[int] = set()

    def begin_step(self) -> None:
        self._step_start, self.has_second_order = next_sequence_number(), False

    def _account_for(self, node: Any) -> bool:
        """Returns whether a node on a checked step was recorded, or else could be listed as made out of sight.

        A node from an earlier step, or from another thread, may be neither.
        """
        if _RECORDED in node.metadata or is_bookkeeping_node(node):
            return True
        # Autocast may have made its cast of a weight earlier, even in a pass without gradients.
        if is_cast_node(node) and leaf_of(node.next_functions[0][0]) is not None:
            return True
        # The engine adds up the gradients that reach one tensor, and under `create_graph` each sum has a node.
        if self.has_second_order and node.name() == "AddBackward0":
            return True
        made_in_this_step = self._step_start <= sequence_number(node) < self._pass_start
        if made_in_this_step:
            reason = IGNORED if node.name() in self._ignored else _OUT_OF_SIGHT
            node.metadata[PLACE] = self.queue.list_unchecked(node.name(), reason, has_backward=True).place
        return made_in_this_step

    def read_graph(self, roots: list[Tensor], recording: bool, own_nodes: int, accumulates: bool) -> None:
        """Looks for unseen nodes in the backward pass that is about to start from these tensors.

        `own_nodes` counts the nodes that checks have made so far, which are no part of the size of a pass.
        """
        previous_start, self._pass_start = self._pass_start, next_sequence_number()
        size = self.size = self._pass_start - previous_start - (own_nodes - self._own_nodes)
        self.queue.backward_passes, self._own_nodes = self.queue.backward_passes + 1, own_nodes
        self._has_accumulated |= accumulates
        trusted = size in self._familiar_sizes and size not in self._suspect_sizes
        if not recording and trusted and self.queue.backward_passes % READ_EVERY:
            return
        if len(nodes := graph_nodes(roots)) >= MOST_NODES:
            reason = f"only {MOST_NODES:,} nodes of its graph were searched for code that was never watched"
            self.queue.list_unchecked("a backward pass", reason, has_backward=True)
        unaccounted: set[Link] = set()
        for node in sorted((node for node in nodes if leaf_of(node) is None), key=sequence_number):
            links = self._known if recording and self._account_for(node) else unaccounted
            links.update(_links(node))
        if recording:
            self.queue.weight_paths.follow(nodes)
        if new := unaccounted - self._known:
            self._suspect_sizes |= {size} & self._familiar_sizes
            self._note_unseen(new, recording, accumulates)
            for leaf in map(leaf_of, nodes):
                if isinstance(leaf, nn.Parameter):
                    self.queue.weight_paths.note_hidden(leaf)
        elif len(self._familiar_sizes) < MOST_KEPT:
            self._familiar_sizes.add(size)

    def note_code(self, code: Link, recording: bool) -> None:
        """Notes an optimizer with its weights, or a compiled graph. Either may be new in a pass that looks familiar."""
        self.has_compiled_code |= not code[0].endswith(".step")
        self._note(code, recording)

    def note_forward_mode(self, source: str, recording: bool) -> None:
        """Notes the line of the program that begins forward-mode differentiation."""
        self._note((f"forward mode at {source}", ""), recording)

    def _note(self, code: Link, recording: bool) -> None:
        if recording:
            self._known.add(code)
        elif code not in self._known:
            self._note_unseen({code}, recording, accumulates=True)

    def _note_unseen(self, links: set[Link], recording: bool, accumulates: bool) -> None:
        """Requests the next step, or for code that has run before, the step on which it should run again."""
        step, unseen = self.queue.step, self._unseen
        gap = min(step - unseen[link].latest_step if link in unseen else 1 for link in links)
        # The step before that is requested too, since a forward pass may come before another optimizer's step.
        self._requested_steps |= {wanted for wanted in (step + gap - 1, step + gap) if wanted > step}
        advice = "its forward pass ran in another thread or an earlier step" if recording else self.queue.advice
        for link in links:
            if link in unseen or len(unseen) < MOST_KEPT:
                unseen.setdefault(link, _Sighting(step, step, advice)).latest_step = step
                unseen[link].is_accumulated |= accumulates

    def take_request(self, step: int) -> bool:
        """Returns whether this step was requested for code that is still unseen, and forgets the request."""
        if step not in self._requested_steps:
            return False
        self._requested_steps.remove(step)
        self._unseen = {link: sighting for link, sighting in self._unseen.items() if link not in self._known}
        if not self._unseen:
            self._suspect_sizes.clear()
        return bool(self._unseen)

    def list_unseen(self) -> None:
        """Lists the code that no checked step ever ran, at the end of the run.

        In a program that trains by `backward()`, a stray call of `torch.autograd.grad` is on no weight's gradient path.
        """
        names = defaultdict(set)
        for link, sighting in self._unseen.items():
            if link not in self._known:
                trains = sighting.is_accumulated or not self._has_accumulated
                names[not trains, sighting.first_step, sighting.advice].add(link[0])
        for (is_stray, step, advice), found in sorted(names.items())[:MOST_LISTED]:
            named = listed(sorted(found), 3)
            reason = f"on step {step} it met ops or weights that were never watched ({named}); {advice}"
            self.queue.list_unchecked("a backward pass", reason, has_backward=not is_stray)
