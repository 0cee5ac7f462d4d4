"""Lists the cures that are worth trying on a call, from the ops that it makes and the cause of its finding."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradlint.call.call import Call, Run
from gradlint.call.tensors import has_standard_strides, tensors_among
from gradlint.device.backends import backend_of
from gradlint.fixes.remedies import GRAD_OUTPUT, dtype_of, has_formula, mask_kind
from gradlint.fixes.unfused import SCALER, STRIDED
from gradlint.op_rules.cures import ATTENTION, COPIES, FUSED_OPTIMIZERS
from gradlint.report.cures import Cure, Remedy
from gradlint.results import Cause
from gradlint.torch_private import EagerDispatchMode, Given, by_name, eagerly, op_name

# A call that makes more kinds of op than this is a composition, and trying each of them would take too long.
_MOST_OPS = 4


@dataclass(frozen=True)
class SeenOp:
    """One op that a call makes, with the arguments of its first use."""

    overload: Any
    given: Given

    @property
    def name(self) -> str:
        """The op as a cure names it."""
        name, namespace = op_name(self.overload), self.overload.namespace
        return FUSED_OPTIMIZERS.get(name, name) if namespace == "aten" else f"{namespace}.{name}"


class _Listing(EagerDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: dict[Any, SeenOp] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if dtype_of(args) and not op.is_view and op_name(op) not in COPIES:
            self.ops.setdefault(op, SeenOp(op, by_name(op, args, kwargs or {})))
        return op(*args, **(kwargs or {}))


def ops_of(call: Call) -> list[SeenOp]:
    """Runs the call to learn which ops it computes with. For an optimizer's step, returns only the fused kernels."""
    listing = _Listing()

    def listed(**inputs: Any) -> Any:
        # With no autograd to take them apart, ops such as conv2d reach the mode whole.
        with torch.inference_mode(not call.is_step), listing:
            return call.fn(**inputs)

    # A call that raises has still shown the op that raised.
    with suppress(Exception), eagerly():
        replace(call, fn=listed).forward({})
    if call.is_step:
        return [seen for seen in listing.ops.values() if op_name(seen.overload) in FUSED_OPTIMIZERS]
    return list(listing.ops.values()) if len(listing.ops) <= _MOST_OPS else []


def _strided(seen: SeenOp, observed: Run | None) -> list[str]:
    """Names the tensors that are not contiguous. If the call raised, its grad_output may be one."""
    tensors = seen.given | {GRAD_OUTPUT: observed.grad_outputs if observed else None}
    names = [name for name, value in tensors.items() if not all(map(has_standard_strides, tensors_among(value)))]
    return names if observed else [*names, GRAD_OUTPUT]


def _takes(backend: Remedy, seen: SeenOp) -> bool:
    """Returns whether an attention backend accepts the call. If not, its cure would only be the math backend's."""
    with (
        warnings.catch_warnings(),
        torch.inference_mode(),
        sdpa_kernel(getattr(SDPBackend, str(backend.attention_backend))),
    ):
        # torch warns of each backend that it did not choose.
        warnings.simplefilter("ignore")
        try:
            seen.overload(**seen.given)
        except RuntimeError:
            return False
    return True


def candidates(seen: SeenOp, call: Call, observed: Run | None, cause: Cause | None) -> Iterator[list[Cure]]:
    """Yields the cures to try for one op, in order: those that the cause points to, and the narrowest, come first."""
    dtype = str(dtype_of(seen.given))

    def cure(remedy: Remedy, only: str = "") -> Cure:
        return Cure(seen.name, call.device.type, dtype, remedy, only)

    if call.is_step:
        narrow = STRIDED if cause is Cause.LAYOUT_DEPENDENT else SCALER
        yield from ([cure(Remedy.UNFUSED, only)] for only in (narrow, ""))
        return
    if cause is Cause.COMPILED_ONLY:
        yield [cure(Remedy.UNCOMPILED)]
        return

    strided = _strided(seen, observed)
    layouts = [cure(Remedy.CONTIGUOUS, only) for only in ([*strided, ""] if len(strided) > 1 else strided)]
    upcast = [cure(Remedy.UPCAST)] if dtype in ("float16", "bfloat16") else []
    others = [cure(Remedy.FORMULA)] if has_formula(seen.overload) else []
    if seen.name == ATTENTION:
        backends = (Remedy(f"{name}-attention") for name in (*backend_of(call.device).attention_kernels, "math"))
        others[:0] = [cure(backend, mask_kind(seen.given)) for backend in backends if _takes(backend, seen)]

    if cause in (Cause.LAYOUT_DEPENDENT, Cause.RAISED):
        in_order = [*layouts, *upcast, *others]
    elif cause in (Cause.DISAGREES_WITH_ITS_FORWARD, Cause.WRONG_FORWARD):
        in_order = [*others, *upcast, *layouts]
    else:
        in_order = [*upcast, *others, *layouts]
    yield from ([each] for each in in_order)
    # A call in half precision may lose precision on top of another fault.
    yield from ([first, second] for first in upcast for second in (*layouts[-1:], *others[-2:]))
