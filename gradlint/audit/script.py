"""Runs a script or a module as `python` would."""

from __future__ import annotations

import atexit
import builtins
import os
import runpy
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

_OURS = (f"{Path(__file__).parents[1]}{os.sep}", runpy.run_path.__code__.co_filename)


def run_main(target: str, arguments: Sequence[str], as_module: bool) -> None:
    """Runs the script as `__main__`, where pickle and spawned workers look for its classes.

    runpy's public functions put the old `__main__` back as they return, though the script's threads and exit handlers
    may still need it. So a module or a folder goes through the function that `python -m` itself calls.
    """
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    # A script that starts itself again by `orig_argv` must not start a second gradlint command.
    options = [word for word in sys.orig_argv[1 : -len(sys.argv)] if word not in ("-m", "-c")]
    sys.orig_argv = [sys.executable, *options, *(["-m"] if as_module else []), target, *arguments]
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
            # Only the low byte leaves the process, so `sys.exit(256)` is a success.
            return (error.code or 0) % 256 if os.name == "posix" else error.code or 0
        print(error.code, file=sys.stderr)
    else:
        error.__traceback__ = _without_our_frames(error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
    return 1


def has_children_to_join() -> bool:
    """Returns whether Python will wait for a multiprocessing child before it exits."""
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and any(not process.daemon for process in multiprocessing.active_children()))


def run_exit_handlers() -> None:
    """Does now what Python does as it exits: it joins the threads, and runs the `atexit` functions."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
