"""Random draws differ by dtype and device, so the reference replays those of the real run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradlint.errors import Unsupported
from gradlint.oracle.run import Run, widen
from gradlint.torch_private import TorchDispatchMode, argument_names, op_name, written_arguments

# Two runs on the same draws differ by roundoff at most, far less than this.
_SAME_DRAWS = 0.02


@cache
def _may_draw(op: Any) -> bool:
    # Fused attention and RNN kernels carry the tag with or without dropout, and give no way to see their mask.
    fused = any(word in op_name(op) for word in ("attention", "rnn", "lstm"))
    return torch.Tag.nondeterministic_seeded in op.tags and not fused


def by_name(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(argument_names(op), args, strict=False)) | kwargs


def draws(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call takes random numbers."""
    if not _may_draw(op):
        return False
    given = by_name(op, args, kwargs)
    return bool(given.get("training")) if "rrelu" in op_name(op) else given.get("train") is not False


class Recorder(TorchDispatchMode):
    """Keeps the numbers that each random op drew, in order."""

    def __init__(self) -> None:
        super().__init__()
        self.tape: list[Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if draws(op, args, kwargs or {}):
            name = op_name(op)
            drawn = result[1] if name == "native_dropout" else args[1] if "rrelu" in name else result
            if isinstance(drawn, Tensor):
                self.tape.append(drawn.detach().to("cpu", copy=True))
        return result


def replay(op: Any, args: tuple[Any, ...], tape: Iterator[Tensor]) -> Any:
    """The result of a random op, given float64 arguments and what the real run drew."""
    name, drawn = op_name(op), next(tape, None)
    elementwise = name == "native_dropout" or "rrelu" in name or written_arguments(op) == ("self",)
    if drawn is None or (elementwise and drawn.shape != args[0].shape):
        raise Unsupported(f"its random draws ({name}) cannot be replayed in float64: the real run drew them elsewhere")
    if name == "native_dropout":
        return args[0] * drawn / (1 - args[1]) if args[1] < 1 else args[0] * 0, drawn
    if "rrelu" in name:
        slopes = args[1].copy_(drawn)
        return args[0].mul_(slopes) if name.endswith("_") else args[0] * slopes
    return args[0].copy_(drawn) if elementwise else widen(drawn).clone()


def record(repeat: Callable[[], Run], original: Run) -> list[Tensor]:
    """The draws of `original`. `repeat` makes the same run eagerly, from the same generator state."""
    with Recorder() as recorder:
        again = repeat()
    for name, output in original.outputs.items():
        first, second = (widen(tensor).nan_to_num(0.0, 0.0, 0.0) for tensor in (output, again.outputs[name]))
        if first.shape != second.shape or (first - second).norm() > _SAME_DRAWS * first.norm():
            raise Unsupported(
                "its random draws cannot be repeated: they come from compiled code, or from a generator of its own"
            )
    return recorder.tape
