"""Reads files up to a size limit, and writes them atomically."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from gradlint.errors import InputError

PARTIAL_SUFFIX = ".partial"


def read(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            # A pipe has no size, so the read is bounded as well.
            too_large = os.fstat(file.fileno()).st_size > limit or len(content := file.read(limit + 1)) > limit
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}") from None
    if too_large:
        raise InputError(f"{path}: larger than the limit of {limit >> 10:,} KiB")
    return content


def write(path: Path, text: str) -> None:
    """Leaves at `path` either all of `text` or what was there before."""
    content = text.encode(errors="backslashreplace")
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)
        else:
            _replace(path.resolve(), content)
    except OSError as error:
        raise InputError(f"{path}: cannot write it: {error.strerror}") from None


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{os.urandom(8).hex()}{PARTIAL_SUFFIX}")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
