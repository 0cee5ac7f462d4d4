"""Installs a hook if this torch supports it, and otherwise lists what the audit misses without it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from gradlint.audit.coverage.queue import CheckQueue
from gradlint.errors import first_line


def install_optional(
    stack: ExitStack,
    queue: CheckQueue,
    watched: str,
    hook: Callable[[], AbstractContextManager[Any]],
    *,
    hides_gradients: bool = False,
) -> bool:
    """Keeps `hook()` installed until `stack` closes, and returns True. If it raises, `watched` becomes a `skip`.

    `hides_gradients` is for a hook without which a gradient could go unjudged and unlisted. Most hooks are not of that
    kind, since each backward pass is searched for the nodes that no recorded call made.
    """
    try:
        stack.enter_context(hook())
    except Exception as error:
        reason = f"gradlint's hook does not fit this version of torch ({first_line(error)})"
        queue.list_unchecked(watched, reason, has_backward=hides_gradients)
        return False
    return True
