"""Where a call is made: the module and the source line, read off the Python stack."""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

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
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if shown := _shown(frame.f_code.co_filename):
            return CallingCode(f"{shown}:{frame.f_lineno}", names)
        names.append(frame.f_code.co_name)
        frame = frame.f_back
    return CallingCode("an unknown line", names)


class Locator:
    """Finds the Location of a call. Module hooks would change what torch compiles and which fast paths it takes."""

    def __init__(self) -> None:
        # Modules and parameters, each with its path from the outermost module that was called.
        self._paths = WeakIdKeyDictionary()

    def here(self) -> Location:
        source, modules = None, []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if frame.f_code is MODULE_CALL:
                modules.append(frame.f_locals["self"])
            elif source is None and (name := _shown(frame.f_code.co_filename)):
                source = f"{name}:{frame.f_lineno}"
            frame = frame.f_back
        return Location(self._path(modules) if modules else None, source)

    def _path(self, modules: list[torch.nn.Module]) -> str:
        """Returns the path of the innermost module within the outermost, which itself goes by its class."""
        root = modules[-1]
        if root not in self._paths:
            for path, part in (*root.named_modules(), *root.named_parameters()):
                self._paths[part] = path.replace("_orig_mod.", "").removesuffix("_orig_mod")
        return next(filter(None, map(self.name_of, modules)), type(uncompiled(root)).__name__)

    def name_of(self, part: object) -> str | None:
        return self._paths.get(part)
