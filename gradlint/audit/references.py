"""The plain-torch formulas that a user gives for custom Functions, directly or in a file. This imports no torch."""

from __future__ import annotations

import runpy
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from gradlint.errors import InputError, first_line

# A key is a Function class or a custom op, or else its name as the report gives it.
Formulas = Mapping[Any, Callable[..., Any]]


def _validated(formulas: Any, source: str) -> Formulas:
    if not isinstance(formulas, Mapping):
        kind = type(formulas).__name__
        raise InputError(f"{source} must be a dict from a Function, or its name, to a formula, not {kind}")
    for key, formula in formulas.items():
        if not (isinstance(key, str) or callable(key)):
            raise InputError(f"{source} has the key {key!r}, which is neither a Function nor a name")
        if not callable(formula):
            raise InputError(f"{source} must give a function for {key!r}, not {type(formula).__name__}")
    return dict(formulas)


def _require_python_file(path: Path) -> None:
    try:
        compile(path.read_bytes(), str(path), "exec")
    except OSError as error:
        raise InputError(f"cannot read the references in {path}: {error.strerror}") from error
    except (SyntaxError, ValueError) as error:
        raise InputError(f"the references in {path} are not valid Python: {error}") from error


def _run(path: Path) -> dict[str, Any]:
    """Runs the file. If it imports the script that is running, it gets that script, which does not start again."""
    script = sys.modules["__main__"]
    spec = getattr(script, "__spec__", None)
    name = spec.name if spec else Path(getattr(script, "__file__", None) or "__main__").stem
    with ExitStack() as stack:
        if name not in sys.modules:
            sys.modules[name] = script
            stack.callback(sys.modules.pop, name, None)
        sys.path.append(str(path.parent))
        stack.callback(sys.path.remove, str(path.parent))
        return runpy.run_path(str(path))


class References:
    """The file is checked for syntax at once, but runs only on first use, after the script's own imports."""

    def __init__(self, formulas: Formulas, file: str | Path | None) -> None:
        self._given = _validated(formulas, "references")
        self._file = None if file is None else Path(file).absolute()
        self._asked_for: set[Any] = set()
        if self._file:
            _require_python_file(self._file)

    @cached_property
    def _loaded(self) -> Formulas | InputError:
        """All the formulas, or else the error, which is kept so that a broken file runs only once."""
        if self._file is None:
            return self._given
        try:
            defined = _run(self._file)
        except (Exception, SystemExit) as error:
            return InputError(f"the references in {self._file} raised {first_line(error)}")
        if "REFERENCES" not in defined:
            return InputError(f"{self._file} does not define REFERENCES, a dict from a Function to its formula")
        try:
            return {**_validated(defined["REFERENCES"], f"REFERENCES in {self._file}"), **self._given}
        except InputError as error:
            return error

    def formula_for(self, function: Any, name: str) -> Callable[..., Any] | None:
        """Returns the formula for a Function or for its name. Raises InputError if the file cannot be loaded."""
        if isinstance(formulas := self._loaded, InputError):
            raise formulas
        self._asked_for |= {function, name}
        return formulas.get(function) or formulas.get(name)

    def unused(self) -> list[str]:
        """Returns the names of the Functions that have a formula and were never judged, as after a misspelling."""
        formulas = vars(self).get("_loaded", self._given)
        keys = () if isinstance(formulas, InputError) else formulas.keys() - self._asked_for
        return sorted(key if isinstance(key, str) else getattr(key, "__name__", str(key)) for key in keys)
