"""The grad_output that a check runs with."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradlint.call.replay import Named, named_tensors
from gradlint.errors import InputError
from gradlint.oracle.run import scattered, stream


class Seeds:
    """The grad_output of each output: the user's, or else drawn once, the same for every run."""

    def __init__(self, given: Any) -> None:
        single = isinstance(given, Tensor)
        self.given: Named | None = None if given is None else named_tensors(given)
        self.single = given if single else None
        self.drawn: Named = {}
        self.generator = stream("grad_output")

    def __call__(self, name: str, output: Tensor) -> Tensor | None:
        if name not in self.drawn and output.requires_grad:
            found = self._draw(output) if self.given is None else self._pick(self.given, name, output)
            if found is not None:
                self.drawn[name] = found
        return self.drawn[name].to(output.dtype) if name in self.drawn else None

    def _draw(self, output: Tensor) -> Tensor:
        # Away from zero, so that every output counts. The mean makes long sums one-signed, and shows any that stall.
        values = scattered(output.shape, self.generator, lambda u: (u - 0.25 + (u - 0.25).sign() / 2).to(output.dtype))
        return values.to(output.device)

    def _pick(self, given: Named, name: str, output: Tensor) -> Tensor | None:
        found = given.get(name)
        if found is None and self.single is not None and not self.drawn:
            found = given.get("output")  # one tensor seeds the first output
        if found is not None and found.shape != output.shape:
            raise InputError(f"grad_output has shape {tuple(found.shape)}, but {name} has {tuple(output.shape)}")
        return None if found is None else found.detach().to(output.device, output.dtype)
