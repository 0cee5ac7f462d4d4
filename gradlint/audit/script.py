"""Runs a script or a module as `python` would."""

from __future__ import annotations

import builtins
import os
import runpy
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

_OURS = (f"{Path(__file__).parents[1]}{os.sep}", runpy.run_path.__code__.co_filename)
_AWAITED = ("torch", "torchvision")


@contextmanager
def once_torch_is_imported(start: Callable[[], None]) -> Iterator[None]:
    """A script may set OMP_NUM_THREADS and the like before it imports torch, so gradlint must not import it first."""
    original, depth, waiting = builtins.__import__, 0, True

    def noting_import(name: str, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth, waiting
        if not waiting or name.partition(".")[0] not in _AWAITED or threading.current_thread() is not main:
            return original(name, *args, **kwargs)
        depth += 1
        try:
            module = original(name, *args, **kwargs)
        finally:
            depth -= 1
        specs = [sys.modules[package].__spec__ for package in _AWAITED if package in sys.modules]
        if not depth and "torch" in sys.modules and not any(getattr(spec, "_initializing", False) for spec in specs):
            stop_waiting()
            start()
        return module

    def stop_waiting() -> None:
        nonlocal waiting
        waiting = False
        if builtins.__import__ is noting_import:
            builtins.__import__ = original

    main = threading.current_thread()
    builtins.__import__ = noting_import
    try:
        yield
    finally:
        stop_waiting()


def run_main(target: str, arguments: Sequence[str], as_module: bool) -> None:
    """Leaves the script as `__main__`, where pickle and spawned workers look for its classes."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    sys.argv = [target, *arguments]
    if as_module:
        sys.path[0] = os.getcwd()
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
    elif os.path.isdir(target):
        sys.path[0] = os.path.abspath(target)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(target))
        path = os.path.abspath(target)
        vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    frames = []
    while traceback is not None:
        frames += [] if traceback.tb_frame.f_code.co_filename.startswith(_OURS) else [traceback]
        traceback = traceback.tb_next
    for frame in reversed(frames):
        traceback = TracebackType(traceback, frame.tb_frame, frame.tb_lasti, frame.tb_lineno)
    return traceback


def exit_status(error: BaseException) -> int:
    """Prints what Python prints for an exception that ends a program, and returns the status that it exits with."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
    else:
        error.__traceback__ = _without_our_frames(error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
    return 1
