"""Intercepts the ways in which a process ends without running its exit handlers: signals, `os._exit` and `os.exec*`."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

TERMINATING = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name))
# A child sends this to its ancestors once `--steps` has stopped it. A process that does not expect it ignores it.
STEPS_DONE = tuple(getattr(signal, name) for name in ("SIGURG",) if hasattr(signal, name))
# A launcher passes on the Ctrl-C that the terminal has sent already. A signal so soon after another is no new request.
ECHO_SECONDS = 2.0

Handler = Callable[[int, Any], None]
BeforeExec = Callable[[str, Sequence[str], Mapping[str, str]], None]


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def handle(numbers: Iterable[int], handler: Handler) -> None:
    """Handles those of these signals that the program neither handles nor ignores, in this process and not in forks."""
    free = [number for number in numbers if _on_main_thread() and signal.getsignal(number) == signal.SIG_DFL]

    def restore() -> None:
        for number in free:
            if signal.getsignal(number) is handler:
                signal.signal(number, signal.SIG_DFL)

    for number in free:
        signal.signal(number, handler)
    after_fork(restore)


def after_fork(callback: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


def die_of(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


class HeldSignals:
    """Inside this block, Ctrl-C, SIGTERM and SIGHUP cannot cost a report. They only end an `interruptible` part."""

    def __init__(self, after_interrupt: bool = False) -> None:
        # This is the last signal that ended such a part.
        self.interrupted_by: int | None = None
        self._interrupting: Sequence[int] = ()
        self._echoes_until = time.monotonic() + ECHO_SECONDS if after_interrupt else 0.0

    def __enter__(self) -> HeldSignals:
        numbers = (signal.SIGINT, *TERMINATING) if _on_main_thread() else ()
        # A handler that was not set from Python is None, and could not be put back.
        held = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
        self._before = {number: signal.signal(number, self._receive) for number in held}
        return self

    def __exit__(self, *details: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _receive(self, number: int, frame: object) -> None:
        if number in self._interrupting and time.monotonic() > self._echoes_until:
            self.interrupted_by, self._echoes_until = number, time.monotonic() + ECHO_SECONDS
            raise KeyboardInterrupt

    @contextmanager
    def interruptible(self, numbers: Sequence[int] = (signal.SIGINT, *TERMINATING)) -> Iterator[None]:
        """One of these signals ends the block, and the program goes on after it."""
        try:
            self._interrupting = numbers
            yield
        except KeyboardInterrupt:
            self.interrupted_by = self.interrupted_by or signal.SIGINT
        finally:
            self._interrupting = ()


def intercept(before_exit: Callable[[int], int], before_exec: BeforeExec) -> None:
    """Makes this process, and no fork of it, call these first. `before_exit` returns the status to exit with."""
    pid, real_exit, real_execv, real_execve = os.getpid(), os._exit, os.execv, os.execve

    @wraps(real_exit)
    def exit_now(status: int) -> None:
        try:
            if os.getpid() == pid:
                status = before_exit(status)
        finally:
            real_exit(status)

    def announce(path: Any, argv: Any, env: Mapping[Any, Any]) -> None:
        # `os.execvp` tries each folder on the PATH in turn, so most of its calls are meant to fail.
        if os.getpid() == pid and os.path.isfile(path) and os.access(path, os.X_OK) and argv:
            variables = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
            program = os.path.realpath(f"/dev/fd/{path}") if isinstance(path, int) else os.fsdecode(path)
            before_exec(os.path.abspath(program), [os.fsdecode(word) for word in argv], variables)

    @wraps(real_execv)
    def execv(path: Any, argv: Any) -> None:
        announce(path, argv, os.environ)
        real_execv(path, argv)

    @wraps(real_execve)
    def execve(path: Any, argv: Any, env: Any) -> None:
        announce(path, argv, env)
        real_execve(path, argv, env)

    # The other `os.exec*` functions call these two.
    vars(os).update(_exit=exit_now, execv=execv, execve=execve)
