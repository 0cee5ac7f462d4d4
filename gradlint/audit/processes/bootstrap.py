"""Carries a run from one process to the next, through the environment.

Every Python child loads this file as it starts, so it imports next to nothing, and works in an interpreter that is
older than gradlint's or does not have it.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module

# Importing `typing` would add a third to the time that Python takes to start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from typing import Any

# This variable holds the run's `Plan`, as JSON.
PLAN_VARIABLE = "GRADLINT_RUN"
STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


class _ImportWatcher:
    """A finder that lets the others find each module, and runs callbacks once the module has been executed."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[], object]]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.callbacks or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._finding.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def execute_and_call_back(module: Any) -> None:
                execute(module)
                for callback in self.callbacks.pop(module.__name__, ()):
                    callback()

            spec.loader.exec_module = execute_and_call_back
        return spec


_imports = _ImportWatcher()


def once_imported(name: str, callback: Callable[[], object]) -> None:
    """Calls `callback` as soon as the program has imported this module, which may be now.

    A script may set OMP_NUM_THREADS and the like before it imports torch, so gradlint must not import it first.
    """
    if name in sys.modules:
        callback()
        return
    _imports.callbacks.setdefault(name, []).append(callback)
    if _imports not in sys.meta_path:
        sys.meta_path.insert(0, _imports)


def warn(message: str) -> None:
    from contextlib import suppress

    with suppress(OSError, ValueError):
        print(f"gradlint: warning: {message}", file=sys.stderr, flush=True)


def own_command() -> list[str]:
    return list(getattr(sys, "orig_argv", None) or [sys.executable, *sys.argv])


def new_entry_name() -> str:
    """Returns a file name for the journal. The names sort by time."""
    import time

    return f"{time.time_ns()}-{os.getpid()}-{os.urandom(4).hex()}.json"


def note_unfollowed(plan_text: str, pid: int | None, command: Sequence[str], reason: str) -> None:
    """Writes the `journal.Entry` of a process that cannot be audited, and warns if it will also go unfixed."""
    import json
    from contextlib import suppress

    plan = json.loads(plan_text)
    entry = {"pid": pid, "command": ascii(" ".join(command))[1:-1], "state": "unfollowed", "reason": reason}
    path = os.path.join(plan["folder"], new_entry_name())
    with suppress(OSError):  # The folder is gone once the run has been reported.
        with open(f"{path}.partial", "w") as file:
            json.dump(entry, file)
        os.replace(f"{path}.partial", path)
    if plan["fix"]:
        warn(f"--fix may not reach `{entry['command']}`, since {reason}")


def _with_startup_folder(python_path: str) -> str:
    if python_path.split(os.pathsep)[0] == STARTUP_FOLDER:
        return python_path
    return os.pathsep.join(filter(None, (STARTUP_FOLDER, python_path)))


def _carrying(environment: Mapping[Any, Any], plan_text: str) -> dict[str, str]:
    """Returns a copy of `environment` under which a Python child joins the run."""
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    variables["PYTHONPATH"] = _with_startup_folder(variables.get("PYTHONPATH", ""))
    variables.setdefault(PLAN_VARIABLE, plan_text)
    return variables


def _option_letters(arguments: Sequence[str]) -> str:
    """Returns the letters of the options in Python's own arguments, such as "uIm" for `-u -I -m train`."""
    letters, words = "", iter(arguments)
    for word in words:
        if not word.startswith("-") or letters.endswith(("c", "m")):
            break
        if word in ("-X", "-W"):
            next(words, None)
        elif not word.startswith(("--", "-X", "-W")):
            letters += word[1] if word.startswith(("-c", "-m")) else word[1:]
    return letters


def _obstacle(command: Sequence[str]) -> str | None:
    """Returns the reason, if any, why a Python in this command line will not load `sitecustomize`."""
    for place, word in enumerate(command):
        name = os.path.basename(word)
        if not (name.startswith("python") and not name[len("python") :].strip(".0123456789t").replace("exe", "")):
            continue
        letters = _option_letters(command[place + 1 :])
        if "c" in letters:  # Tools run such programs in isolation, just to ask an interpreter about itself.
            continue
        for letter in "IES":
            if letter in letters:
                return f"Python was started with -{letter}"
        if any(before.startswith("PYTHONPATH=") and before.count("PYTHONPATH") == 1 for before in command[:place]):
            return "its command replaces PYTHONPATH, where it could add to it"
    return None


def carry_into_children(plan_text: str) -> None:
    """Keeps the run in the environment of children, even if the program sets PYTHONPATH or gives them its own `env`."""
    real_putenv, real_system = os.putenv, os.system

    def note_if_out_of_reach(command: Any, pid: int | None) -> None:
        # A string, or an argument of `sh -c`, is a whole command line.
        parts = [command] if isinstance(command, (str, bytes, os.PathLike)) else command
        words = [word for part in parts for word in os.fsdecode(part).split()]
        reason = _obstacle(words)
        if reason:
            note_unfollowed(plan_text, pid, words, reason)

    def system(command: Any) -> int:
        note_if_out_of_reach(command, None)
        return real_system(command)

    def putenv(name: Any, value: Any) -> None:
        is_path = os.fsdecode(name) == "PYTHONPATH"
        real_putenv(name, _with_startup_folder(os.fsdecode(value)) if is_path else value)

    def wrap_popen() -> None:
        import subprocess
        from functools import wraps

        real_init = subprocess.Popen.__init__

        @wraps(real_init)
        def init(process: Any, *args: Any, **kwargs: Any) -> None:
            if kwargs.get("env") is not None:
                kwargs["env"] = _carrying(kwargs["env"], plan_text)
            elif PLAN_VARIABLE not in os.environ or "PYTHONPATH" not in os.environ:
                kwargs["env"] = _carrying(os.environ, plan_text)
            real_init(process, *args, **kwargs)
            note_if_out_of_reach(process.args, process.pid)

        subprocess.Popen.__init__ = init  # type: ignore[method-assign,assignment]

    vars(os).update(putenv=putenv, system=system)
    once_imported("subprocess", wrap_popen)


def start_in_parent(plan_text: str) -> None:
    os.environ[PLAN_VARIABLE] = plan_text
    os.environ["PYTHONPATH"] = _with_startup_folder(os.environ.get("PYTHONPATH", ""))
    carry_into_children(plan_text)


def start_in_child(follower: str) -> None:
    """`follower` names the module whose `join_run` takes over, once the program has imported torch."""
    plan_text = os.environ.get(PLAN_VARIABLE, "")

    def join() -> None:
        if os.environ.get(PLAN_VARIABLE, plan_text) != plan_text:  # This process is a `gradlint run` of its own.
            return
        try:
            import_module(follower).join_run(plan_text)
        except Exception as error:
            reason = f"{sys.executable} cannot run gradlint ({type(error).__name__}: {error})"
            note_unfollowed(plan_text, os.getpid(), own_command(), ascii(reason)[1:-1])

    if plan_text:
        carry_into_children(plan_text)
        once_imported("torch", join)
