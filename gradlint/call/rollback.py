"""Undoes what the reruns of a user's custom Function do to the program's tensors and objects."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

import torch
from torch import Tensor

from gradlint.call.isolation import Refused
from gradlint.call.python_state import PythonState
from gradlint.call.tensors import overlaps, storage_of, tensors_among
from gradlint.torch_private import (
    EagerDispatchMode,
    by_name,
    in_backward,
    in_function_forward,
    unobserved,
    version_preserved,
    written_arguments,
)

# Batch norm changes these arguments, though its schema does not say so.
WRITTEN_UNDECLARED = ("running_mean", "running_var")
_REACHES_WEIGHTS = "it reaches trainable tensors other than through its arguments, so it cannot run on copies"


class Rollback(EagerDispatchMode):
    """While it is `active`, each tensor from outside is saved before a Function first changes it.

    `weights` has the ids of the trainable tensors among the Function's arguments, for which it is given copies. With
    `in_all_code`, it saves what any op changes, and not only those of a Function or of a backward pass.
    """

    supports_higher_order_operators = True

    def __init__(self, state: PythonState, weights: Collection[int], in_all_code: bool = False) -> None:
        super().__init__()
        self._state, self._weights, self._in_all_code = state, weights, in_all_code
        # These storages were allocated while it was active, and so are not the program's.
        self._own: WeakSet[Any] = WeakSet()
        self._saved: set[int] = set()
        self._undo = ExitStack()

    def restore(self) -> None:
        """Puts everything back. Call it before each rerun too, so that all start from the same state."""
        with unobserved(), torch.no_grad():
            self._undo.close()
            self._saved.clear()
            self._state.restore()

    def _is_outside(self, tensor: Tensor) -> bool:
        return (storage := storage_of(tensor)) is not None and storage not in self._own

    def _save(self, tensor: Tensor) -> None:
        if id(tensor) in self._saved or not self._is_outside(tensor):
            return
        self._saved.add(id(tensor))
        with unobserved():
            memory = tensor.data
            if not tensor.is_inference():  # A backward pass that is still to come must find its version unchanged.
                self._undo.enter_context(version_preserved(tensor))
            self._undo.callback(Tensor.data.__set__, tensor, memory)  # type: ignore[attr-defined]
            if not overlaps(memory):
                self._undo.callback(memory.copy_, memory.clone())

    def _refuse_weights(self, args: Any, kwargs: Any) -> None:
        for tensor in tensors_among((args, kwargs)):
            # With autograd on, a backward pass inside the Function would add to the program's own gradients.
            is_trained = tensor.requires_grad and (torch.is_grad_enabled() or id(tensor) in self._weights)
            if is_trained and self._is_outside(tensor):
                raise Refused(_REACHES_WEIGHTS)

    def _save_written(self, op: Any, args: Any, kwargs: Any) -> None:
        if hasattr(op, "tags"):
            given = by_name(op, args, kwargs)
            for tensor in tensors_among([given.get(name) for name in (*written_arguments(op), *WRITTEN_UNDECLARED)]):
                self._save(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_in_function = in_function_forward() or in_backward()
        if is_in_function:
            self._refuse_weights(args, kwargs)
        if is_in_function or self._in_all_code:
            self._save_written(op, args, kwargs)
        result = op(*args, **kwargs)
        # `torch.tensor` makes its result out of sight, and then shows it to this op.
        given = () if op is torch.ops.aten.lift_fresh.default else tensors_among((args, kwargs))
        self._own |= set(map(storage_of, tensors_among(result))) - set(map(storage_of, given)) - {None}
        return result

    @contextmanager
    def active(self) -> Iterator[None]:
        thread, data = threading.get_ident(), Tensor.data

        def set_data(tensor: Tensor, values: Tensor) -> None:
            if in_backward() or (threading.get_ident() == thread and in_function_forward()):
                self._save(tensor)
            data.__set__(tensor, values)  # type: ignore[attr-defined]

        try:
            # No op sees an assignment to `data`.
            with patch.object(Tensor, "data", property(data.__get__, set_data)), self:  # type: ignore[attr-defined]
                yield
        finally:
            self.restore()
