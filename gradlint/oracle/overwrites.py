"""Finds the writes that a run should not have made. They are a finding by themselves, and the cause of any other."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from gradlint.call.call import Call, Run
from gradlint.call.writes import stale_saved_tensors
from gradlint.torch_private import eagerly


def bad_writes(call: Call, observed: Run, *, is_wrong: bool) -> tuple[str, ...]:
    """Returns a sentence for each. For a wrong gradient, one more run compares all that torch's own ops saved."""
    found = (*observed.overruns, *observed.overwrites)
    if found or not (is_wrong and call.watches_writes and call.may_rerun and observed.gradients) or call.compile:
        return found
    # An experiment that cannot run is no evidence, and `torch.func` refuses these hooks.
    with suppress(Exception), eagerly(), stale_saved_tensors() as stale:
        replace(call, earlier=None).run()
        return tuple(stale[:1])
    return ()
