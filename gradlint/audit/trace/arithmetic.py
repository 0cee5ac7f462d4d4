"""Notes what the ops of a run say about the noise in its values: their precision, and their kinks and jumps."""

from __future__ import annotations

from typing import Any

import torch

from gradlint.audit.capture.graphs import TracedGraph
from gradlint.audit.dataflow.events import Op
from gradlint.device.arithmetic import operand_roundoff
from gradlint.device.flags import TF32_KINDS
from gradlint.op_rules.dataflow import has_jump, has_kink
from gradlint.oracle.constants import coarsest, roundoff


class Arithmetic:
    def __init__(self) -> None:
        self._dtypes: set[torch.dtype] = set()
        self._devices: set[torch.device] = set()
        self._has_jumps = self._has_kinks = False

    def note(self, op: Op) -> tuple[bool, bool]:
        """Returns whether the op's result may jump, and whether its gradient may."""
        floats = [tensor for tensor in op.inputs if tensor.is_floating_point()]
        graph = op.call.fn if op.call and isinstance(op.call.fn, TracedGraph) else None
        names = graph.op_names if graph else {op.name} if floats else set()
        if op.nodes or op.is_opaque:
            self._dtypes |= graph.dtypes if graph else {tensor.dtype for tensor in op.outputs}
            self._devices |= {tensor.device for tensor in op.outputs}
        is_unknown = graph.has_custom_code or graph.calls_modules if graph else op.is_opaque
        jumps, kinks = any(map(has_jump, names)), is_unknown or any(map(has_kink, names))
        self._has_jumps, self._has_kinks = self._has_jumps or jumps, self._has_kinks or kinks
        return jumps, kinks

    def fields(self) -> dict[str, Any]:
        """Returns the fields of a traced step, from all that the run has shown so far."""
        shortened = [operand_roundoff(on, kind, torch.float32, False) for on in self._devices for kind in TF32_KINDS]
        unit = max([roundoff(coarsest(self._dtypes)), *shortened])
        return {"roundoff": unit, "has_jumps": self._has_jumps, "has_kinks": self._has_kinks}
