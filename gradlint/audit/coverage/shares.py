"""Keeps track of the shares of a call that is too large to copy whole, which are judged on different steps."""

from __future__ import annotations

from typing import Any


class Shares:
    """Most calls have one share. Sites that the same code makes on batches of other shapes use the same object."""

    def __init__(self) -> None:
        self.count, self._turn = 1, 0
        # These have passed, each with the fields of its result.
        self.passed: dict[int, dict[str, Any]] = {}

    @property
    def next(self) -> int:
        """The first share that has not passed, from the one whose turn it is, or that one if all have."""
        in_turn = [(self._turn + later) % self.count for later in range(self.count)]
        return next((share for share in in_turn if share not in self.passed), in_turn[0])

    @property
    def have_all_passed(self) -> bool:
        return len(self.passed) >= self.count

    def note_copy(self, share: int, count: int) -> None:
        if count != self.count:
            self.passed.clear()
        self.count, self._turn = count, share + 1

    def note_pass(self, share: int, fields: dict[str, Any]) -> dict[str, Any]:
        """Returns the fields with the tensors and the examined elements of all the shares that have passed."""
        if fields.get("gradients"):  # A share of which only the forward was seen must have another turn.
            self.passed = {other: earlier for other, earlier in self.passed.items() if earlier.get("gradients")}
        elif any(earlier.get("gradients") for earlier in self.passed.values()):
            return fields
        if share < self.count:
            self.passed[share] = fields
        joined = dict(fields)
        for part in ("gradients", "outputs") if len(self.passed) > 1 else ():
            tensors = [found for each in self.passed.values() for found in each[part]]
            by_name = {found.name: found for found in tensors}
            seen = {name: sum(found.examined or 0 for found in tensors if found.name == name) for name in by_name}
            joined[part] = tuple(
                found.model_copy(update={"examined": min(round(seen[name], 6), 1.0)}) for name, found in by_name.items()
            )
        return joined
