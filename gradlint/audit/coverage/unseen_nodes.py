"""Accounts for the autograd nodes of each backward pass: made by a watched call, made out of sight, or new code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from gradlint.audit.capture.gradient_hooks import is_leaf
from gradlint.audit.coverage.queue import Ledger
from gradlint.call.replay import graph_nodes
from gradlint.torch_private import next_sequence_number, sequence_number, view_base

# The name of a node, and that of one that it feeds, or the id of a weight. A longer loop has no more of them.
Link = tuple[str, str | int]

# Autograd makes these anew when a view's base changes.
_BOOKKEEPING = ("AsStridedBackward", "ViewBackward", "torch::autograd::")
_OUT_OF_SIGHT = "it was made out of sight: in TorchScript, another thread, a backward pass or earlier compiled code"
_CLAIMED = "gradlint watched"
# A graph of a familiar size is read on one pass in this many. A prime, so that passes that alternate all get a turn.
READ_EVERY = 31
# torch overflows the stack as it frees a chain of some 50,000 nodes that Python has seen.
MOST_NODES = 20_000
MOST_KEPT, MOST_LISTED, MOST_NAMED = 1024, 8, 3


@dataclass
class _Sighting:
    first: int
    latest: int
    # How to have it checked.
    advice: str


def _links(node: Any) -> Iterable[Link]:
    name = node.name()
    for following, _ in node.next_functions:
        if following is not None:
            weight = is_leaf(following) and isinstance(following.variable, nn.Parameter)
            yield name, id(following.variable) if weight else following.name()


def makers(values: Iterable[Any]) -> set[Any]:
    """The nodes of the tensors among these, and of their bases."""
    tensors = [value for value in values if isinstance(value, Tensor) and value.requires_grad]
    return {t.grad_fn for tensor in tensors for t in (tensor, view_base(tensor)) if t is not None} - {None}


def claim(nodes: Iterable[Any], given: Container[Any] = (), numbers: Container[int] = ()) -> None:
    """Marks a watched call's nodes, down to those of its inputs. Each thread has its own numbers."""
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node not in given and _CLAIMED not in node.metadata:
            node.metadata[_CLAIMED] = True
            waiting += [own for own, _ in node.next_functions if own is not None and sequence_number(own) in numbers]


class Census:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        # The first node of this step.
        self._first_node = next_sequence_number()
        self._known: set[Link] = set()
        self._unseen: dict[Link, _Sighting] = {}
        self._wanted_steps: set[int] = set()
        # How many nodes were made between two passes, where the second had nothing new.
        self._familiar: set[int] = set()
        # Sizes that have had new code, which may come only now and then.
        self._suspect: set[int] = set()
        self._last_node, self._passes = self._first_node, 0

    def begin_step(self) -> None:
        self._first_node = next_sequence_number()

    def _accounted(self, node: Any) -> bool:
        """On a watched pass. A node from an earlier step, or from another thread, may not be."""
        if _CLAIMED in node.metadata or node.name().startswith(_BOOKKEEPING):
            return True
        if made_here := self._first_node <= sequence_number(node) < self._last_node:
            self.ledger.unchecked(node.name(), _OUT_OF_SIGHT, backward=True)
        return made_here

    def count(self, roots: list[Tensor], watched: bool) -> None:
        earlier, self._last_node = self._last_node, next_sequence_number()
        size, self._passes = self._last_node - earlier, self._passes + 1
        if not watched and size in self._familiar and size not in self._suspect and self._passes % READ_EVERY:
            return
        met: set[Link] = set()
        if len(nodes := graph_nodes(roots, MOST_NODES)) >= MOST_NODES:
            reason = f"only {MOST_NODES:,} nodes of its graph were searched for code that was never watched"
            self.ledger.unchecked("a backward pass", reason, backward=True)
        for node in sorted((node for node in nodes if not is_leaf(node)), key=sequence_number):
            (self._known if watched and self._accounted(node) else met).update(_links(node))
        if new := met - self._known:
            self._suspect |= {size} & self._familiar
            self._sight(new, watched)
        elif len(self._familiar) < MOST_KEPT:
            self._familiar.add(size)

    def meet(self, code: Link, watched: bool) -> None:
        """An optimizer with its weights, or a compiled graph. Either may be new in a pass that looks familiar."""
        if watched:
            self._known.add(code)
        elif code not in self._known:
            self._sight({code}, watched)

    def _sight(self, links: set[Link], watched: bool) -> None:
        """Asks for the next step. If the code has come before, asks for the step on which it should come again."""
        step, unseen = self.ledger.step, self._unseen
        gap = min(step - unseen[link].latest if link in unseen else 1 for link in links)
        # The step before it too, since a forward pass may come before another optimizer's step.
        self._wanted_steps |= {wanted for wanted in (step + gap - 1, step + gap) if wanted > step}
        advice = "its forward pass ran in another thread or an earlier step" if watched else self.ledger.advice
        for link in links:
            if link in unseen or len(unseen) < MOST_KEPT:
                unseen.setdefault(link, _Sighting(step, step, advice)).latest = step

    def asks_for(self, step: int) -> bool:
        if step not in self._wanted_steps:
            return False
        self._wanted_steps.remove(step)
        self._unseen = {link: sighting for link, sighting in self._unseen.items() if link not in self._known}
        if not self._unseen:
            self._suspect.clear()
        return bool(self._unseen)

    def list_unseen(self) -> None:
        names = defaultdict(set)
        for link, sighting in self._unseen.items():
            if link not in self._known:
                names[sighting.first, sighting.advice].add(link[0])
        for (step, advice), found in sorted(names.items())[:MOST_LISTED]:
            named = ", ".join(sorted(found)[:MOST_NAMED] + ["..."] * (len(found) > MOST_NAMED))
            reason = f"on step {step} it met ops or weights that were never watched ({named}); {advice}"
            self.ledger.unchecked("a backward pass", reason, backward=True)
