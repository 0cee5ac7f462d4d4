"""For ops that raise a plain error where a device lacks the path that was asked for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from gradlint.errors import Unsupported


@contextmanager
def path_present(device: object, refusal: str, lacking: str) -> Iterator[None]:
    """A workload's `prepare`: skips the case where torch raises an error that has the words of `refusal`."""
    try:
        yield
    except RuntimeError as error:
        if refusal in str(error):
            raise Unsupported(f"{lacking} on {device}") from error
        raise
