"""Where a call is made: the module and the source line, read off the Python stack."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Literal, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.torch_private import MODULE_CALL, uncompiled

_PLUMBING = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parents[1]}{os.sep}",
    f"{Path(torch.__file__).parents[1] / 'torchvision' / 'ops'}{os.sep}",
    "<eval_with_key>",
    "<frozen",
)
_STANDARD_LIBRARY = f"{Path(os.__file__).parent}{os.sep}"
_UNKNOWN_LINE = "an unknown line"


class Location(NamedTuple):
    module: str | None = None
    source: str | None = None


@lru_cache(maxsize=1024)
def _shown(filename: str) -> str | None:
    """Returns the name of a file in a report, or None for a file that only passes calls on."""
    if filename.startswith(_PLUMBING):
        return None
    _, installed, inside = filename.rpartition(f"site-packages{os.sep}")
    return inside if installed else filename.removeprefix(f"{os.getcwd()}{os.sep}")


class CallingCode(NamedTuple):
    source: str
    # The names of the functions in torch that lie between that line and the present op.
    torch_functions: list[str]


def calling_code() -> CallingCode:
    """Returns the innermost line on the stack that is neither torch's nor gradlint's."""
    names: list[str] = []
    for frame in _frames():
        if shown := _shown(frame.f_code.co_filename):
            return CallingCode(f"{shown}:{frame.f_lineno}", names)
        names.append(frame.f_code.co_name)
    return CallingCode(_UNKNOWN_LINE, names)


def _frames() -> Iterator[FrameType]:
    """Yields the frames of the stack, the innermost first. A frame that held itself would keep its tensors alive."""
    frame = sys._getframe(1).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


class Line(NamedTuple):
    """A line of the user's own code, with the line of an installed library that it had led to, if any."""

    source: str
    library: str | None = None

    def __str__(self) -> str:
        return f"{self.source} (in {self.library})" if self.library else self.source


@lru_cache(maxsize=1024)
def _author(filename: str) -> Literal["user", "library"] | None:
    """Returns None for a file of torch, of gradlint or of Python itself."""
    if not _shown(filename):
        return None
    if f"site-packages{os.sep}" in filename:
        # Its decorator wraps torch's deprecated functions.
        return None if filename.endswith("typing_extensions.py") else "library"
    return None if filename.startswith(_STANDARD_LIBRARY) else "user"


def own_line(*, outside_modules: bool = False) -> Line:
    """Returns the innermost line of the user's own code. With `outside_modules`, no line of a `forward` counts."""
    frames, library = _frames(), None
    if outside_modules:
        stack = list(frames)
        outermost = max((depth for depth, frame in enumerate(stack) if frame.f_code is MODULE_CALL), default=0)
        frames = iter(stack[outermost:])
    for frame in frames:
        if author := _author(frame.f_code.co_filename):
            line = f"{_shown(frame.f_code.co_filename)}:{frame.f_lineno}"
            if author == "user":
                return Line(line, library)
            library = library or line
    return Line(library or _UNKNOWN_LINE)


def stack_digest() -> int:
    """Returns a number that stands for the lines that led here. It is the same in every process of a job."""
    lines = [(frame.f_code.co_name, frame.f_lineno) for frame in _frames() if _author(frame.f_code.co_filename)]
    return zlib.crc32(repr(lines).encode())


def running_modules() -> list[torch.nn.Module]:
    """Returns the modules whose forward is running, the innermost first."""
    return [frame.f_locals["self"] for frame in _frames() if frame.f_code is MODULE_CALL]


def variable_name(value: object) -> str | None:
    """Returns the name that the script has for a value. Only globals are read: reading locals would keep them alive."""
    variables = vars(sys.modules["__main__"]) if "__main__" in sys.modules else {}
    return next((name for name, found in list(variables.items()) if found is value), None)


class Locator:
    """Finds the Location of a call. Module hooks would change what torch compiles and which fast paths it takes."""

    def __init__(self) -> None:
        # Modules and parameters, each with its path from the outermost module that was called.
        self._paths = WeakIdKeyDictionary()

    def here(self) -> Location:
        modules, source = running_modules(), calling_code().source
        return Location(self._path(modules) if modules else None, None if source == _UNKNOWN_LINE else source)

    def _path(self, modules: list[torch.nn.Module]) -> str:
        """Returns the path of the innermost module within the outermost, which itself goes by its class."""
        root = modules[-1]
        if root not in self._paths:
            for path, part in (*root.named_modules(), *root.named_parameters()):
                self._paths[part] = path.replace("_orig_mod.", "").removesuffix("_orig_mod")
        return next(filter(None, map(self.name_of, modules)), type(uncompiled(root)).__name__)

    def modules(self) -> list[tuple[str, torch.nn.Module]]:
        """Returns each module that is known and still alive, after its path."""
        return [(path, part) for part, path in self._paths.items() if isinstance(part, torch.nn.Module)]

    def name_of(self, part: object) -> str | None:
        return self._paths.get(part)
