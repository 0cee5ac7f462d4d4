"""Runs a script or a module as `python` would."""

from __future__ import annotations

import builtins
import os
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

_OURS = (f"{Path(__file__).parents[1]}{os.sep}", runpy.run_path.__code__.co_filename)
_AWAITED = ("torch", "torchvision")


class _ImportFinder:
    """Calls `start` once torch has been imported, or once torchvision has, if that is what imports torch."""

    def __init__(self, start: Callable[[], None]) -> None:
        self._start, self._depth, self.waiting = start, 0, True

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _AWAITED or not self.waiting:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader.exec_module = partial(self._execute, spec.loader.exec_module)  # type: ignore[method-assign]
        return spec

    def _execute(self, exec_module: Callable[[ModuleType], None], module: ModuleType) -> None:
        self._depth += 1
        try:
            exec_module(module)
        finally:
            self._depth -= 1
        self.start_if_imported()

    def start_if_imported(self) -> None:
        if self.waiting and not self._depth and "torch" in sys.modules:
            self.waiting = False
            self._start()


@contextmanager
def once_torch_is_imported(start: Callable[[], None]) -> Iterator[None]:
    """A script may set OMP_NUM_THREADS and the like before it imports torch, so gradlint must not import it first."""
    finder = _ImportFinder(start)
    sys.meta_path.insert(0, finder)
    try:
        finder.start_if_imported()
        yield
    finally:
        finder.waiting = False
        sys.meta_path[:] = [other for other in sys.meta_path if other is not finder]


def run_main(target: str, arguments: Sequence[str], as_module: bool) -> None:
    """Runs the script as `__main__`, where pickle and spawned workers look for its classes.

    runpy's public functions put the old `__main__` back as they return, though the script's threads and exit handlers
    may still need it. So a module or a folder goes through the function that `python -m` itself calls.
    """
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
        if not traceback.tb_frame.f_code.co_filename.startswith(_OURS):
            frames.append(traceback)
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
