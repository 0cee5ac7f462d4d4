"""What is kept of an opaque call: host copies if they fit, and otherwise the program's own tensors."""

from __future__ import annotations

from contextlib import suppress

import torch
from torch import Tensor

from gradlint.audit.capture.copies import Capture, MemoryLimit, NoRoom, bytes_to_copy, to_host
from gradlint.audit.capture.invocation import Invocation
from gradlint.call.replay import Named
from gradlint.call.tensors import bit_sum, storage_of, strided_copy


def is_opaque(call: Invocation) -> bool:
    return call.kind != "torch"


class OpaqueCapture(Capture):
    """Host copies of a call, unless they do not fit the memory limit. The capture is then *live*.

    A live capture holds the weights and their gradients where they are, and copies other tensors on their device. It
    must be judged straight after the backward pass, before an optimizer changes the weights.
    """

    @property
    def is_live(self) -> bool:
        return not self.is_whole

    def _add_inputs(self, inputs: Named, like_outputs: Named, memory: MemoryLimit) -> None:
        self._memory = memory
        # These are the checksums of the weights that are held, and not copied. A version would miss `weight.data`.
        self.held: Named = {}
        if bytes_to_copy(self.call, inputs, {}) <= memory.limit:
            super()._add_inputs(inputs, {}, memory)
            return
        self.is_whole, self.held = False, {name: bit_sum(inputs[name]) for name in self.call.weights}
        # A kernel may overwrite its other inputs.
        self.inputs = {name: t.detach() if name in self.held else strided_copy(t) for name, t in inputs.items()}

    def add_outputs(self, outputs: Named) -> None:
        # The size of the outputs is not known before the call. Their grad_outputs are as large again.
        with suppress(NoRoom):
            if self.is_whole:
                self._memory.reserve(self, 2 * sum(tensor.nbytes for tensor in outputs.values()))
                super().add_outputs(outputs)
                return
        self.is_whole, self.outputs = False, {name: tensor.detach().clone() for name, tensor in outputs.items()}

    def add_grad_output(self, name: str, grad_output: Tensor) -> None:
        self.grad_outputs[name] = to_host(grad_output) if self.is_whole else strided_copy(grad_output)

    def add_gradient(self, name: str, term: Tensor | None) -> None:
        if self.is_whole:
            super().add_gradient(name, term)
            return
        self.differentiated[name] = None
        term = torch.zeros_like(self.inputs[name], device=self.call.device) if term is None else term.to_dense()
        # Autograd leaves a weight's gradient as it is while it is held here. The next kernel may overwrite any other.
        kept = term if name in self.held else term.detach().clone()
        self.gradients[name] = self.gradients[name] + kept if name in self.gradients else kept

    @property
    def is_stale(self) -> bool:
        """Whether a weight has changed since the call, or its memory has been freed, as FSDP does."""
        weights = ((self.inputs[name], before) for name, before in self.held.items())
        return any(t.numel() and (storage_of(t) is None or bit_sum(t) != before) for t, before in weights)
