"""What a rerun changes in the state that its code can reach is put back."""

import ctypes
import queue
import random
import threading
from array import array
from functools import lru_cache

import numpy
import pytest

from gradlint.call.python_state import PythonState
from gradlint.errors import Unsupported


class Total:
    value = 0

    def __iadd__(self, other):
        self.value += other
        return self


def counting_in(values):
    def count():
        values[0] += 1
        return getattr(values[0], "value", None) or int(values[0])

    return count


def counting_in_thread():
    local = threading.local()

    def count():
        local.count = getattr(local, "count", 0) + 1
        return local.count

    return count


def counting_in_cache():
    buffer = lru_cache(lambda: numpy.zeros(1))
    buffer()
    return lambda: counting_in(buffer())()


STATEFUL = {
    "bound method": lambda: random.Random(0).random,
    "bound NumPy method": lambda: numpy.random.default_rng(0).random,
    "operator": lambda: counting_in([Total()]),
    "large array": lambda: counting_in(numpy.zeros(1 << 18)),
    "array": lambda: counting_in(array("i", [0])),
    "ctypes": lambda: counting_in((ctypes.c_int * 1)()),
    "thread local": counting_in_thread,
    "cache": counting_in_cache,
}


@pytest.mark.parametrize("name", STATEFUL)
def test_a_call_after_a_restore_gives_what_the_undone_one_gave(name):
    call = STATEFUL[name]()
    state = PythonState([call])
    first = call()
    assert call() != first
    state.restore()
    assert call() == first


def test_code_that_can_reach_a_queue_is_refused():
    with pytest.raises(Unsupported, match="queue"):
        PythonState([queue.Queue().get])
