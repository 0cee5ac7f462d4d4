"""Keeps gradlint's own work from showing in a test."""

import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def unnoticed() -> Iterator[None]:
    """Hides a block's warnings from `-W error` and `recwarn`, and restores `random`, which importing Dynamo moves."""
    state = random.getstate()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(state)
