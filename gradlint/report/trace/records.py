"""The records of a trace, and the compressed text that a report holds them as."""

from __future__ import annotations

import base64
import math
import zlib
from typing import Annotated, Literal

from pydantic import Field, FiniteFloat, ValidationError

from gradlint.errors import InputError
from gradlint.results import ByName, Items, Rank, Record

# A trace that unpacks to more than this is refused. That of a 7B model is about a twentieth of it.
MAX_BYTES = 256 << 20

# "data" is an input of an outermost module, or of an op outside all modules, that the weights did not produce.
Role = Literal["data", "input", "output", "loss", "grad_output", "grad_input"]
GRADIENT_ROLES: tuple[Role, ...] = ("grad_output", "grad_input")
Setting = bool | FiniteFloat | str | None
# No float32 is larger than this, and neither its square nor a sum of those can overflow in Python.
Figure = Annotated[float, Field(ge=-1e60, le=1e60)]
Count = Annotated[int, Field(ge=0, lt=1 << 62)]


class Sketch(Record):
    """A few sums of a tensor's elements, each under other random signs.

    The signs go by an element's logical position. So the root mean square of the differences between two tensors' sums
    estimates the norm of their difference, and the sums of shards add up to those of the whole.
    """

    dtype: str
    shape: Annotated[Items[Count], Field(max_length=64)]
    # This counts the elements that went in, from all ranks and backward passes. A shard has fewer than its shape.
    elements: Count
    # This is None if an element is not finite, and then there are no sums.
    norm: Annotated[Figure, Field(ge=0)] | None = None
    sums: Items[Figure] = ()
    # These are of the tensor's sum over its first dimension, which is the same however a batch is split or ordered.
    pooled: Items[Figure] = ()

    @property
    def size(self) -> float:
        """The root mean square of the elements."""
        return math.inf if self.norm is None else self.norm / math.sqrt(self.elements or 1)


class Place(Record):
    """One tensor that enters or leaves a module, or the loss."""

    role: Role
    module: str
    # This names the tensor among the module's arguments or results.
    label: str = ""
    # This counts the module's earlier calls in the same forward pass.
    call: Count = 0
    # This is the module that called it, if one did.
    caller: str | None = None
    sketch: Sketch
    # An op whose result or gradient jumps at a threshold, as those of top-k and ReLU do, has just made it.
    may_jump: bool = False
    # If random numbers were drawn since the place before, this is a checksum of the generators' states.
    draws: int | None = None

    @property
    def key(self) -> tuple[str, str, int, str]:
        return self.role, self.module, self.call, self.label


class Weight(Record):
    """A parameter or a buffer, as a step found it."""

    name: str
    # The model has the same tensor under these names too.
    aliases: Items[str] = ()
    value: Sketch
    # If the step's optimizer holds it, these are its group in `Step.groups` and its place in that group.
    group: Count | None = None
    position: Count = 0
    has_gradient: bool = False
    gradient: Sketch | None = None
    # This is the weight once the optimizer has stepped.
    stepped: Sketch | None = None
    # The optimizer had state for it before the step, and this count of earlier steps if it keeps one.
    has_state: bool = False
    state_steps: FiniteFloat | None = None


class Step(Record):
    """What led up to one step of one optimizer."""

    number: Count
    # This counts the optimizers that stepped earlier in the same training step.
    turn: Count = 0
    optimizer: str | None = None
    groups: Items[ByName[Setting]] = ()
    weights: Items[Weight] = ()
    # These are in the order in which they were computed. The backward passes of a step are added up.
    places: Items[Place] = ()
    passes: Count = 0
    # This is the unit roundoff of the coarsest arithmetic that the run declared, by a dtype, autocast or TF32.
    roundoff: Annotated[float, Field(ge=0, le=1)] = 0.0
    # The run has an op whose result jumps, and one whose gradient does.
    has_jumps: bool = False
    has_kinks: bool = False
    # Some calls or passes came after the limits on what is recorded.
    is_cut: bool = False
    # A GradScaler skipped this many batches just before.
    skipped: Count = 0


class Trace(Record):
    """The traced steps of one process, or of the ranks of one job added together."""

    seed: int
    ranks: Annotated[Items[Rank], Field(min_length=1)] = (0,)
    world_size: Annotated[int, Field(ge=1)] = 1
    steps: Items[Step] = ()
    # This says why a part of the run is missing, if one is.
    note: str = ""


def packed(trace: Trace) -> str:
    return base64.b64encode(zlib.compress(trace.model_dump_json(exclude_defaults=True).encode())).decode()


def unpacked(text: str) -> Trace:
    """Raises InputError if the text is not a trace."""
    try:
        inflater = zlib.decompressobj()
        content = inflater.decompress(base64.b64decode(text), MAX_BYTES)
        if inflater.unconsumed_tail:
            raise InputError(f"its trace unpacks to more than {MAX_BYTES >> 20} MiB")
        return Trace.model_validate_json(content)
    except ValidationError as error:
        raise InputError(f"its trace is damaged: {error.errors(include_input=False)[0]['msg']}") from None
    except (ValueError, zlib.error) as error:
        raise InputError(f"its trace is damaged: {error}") from None
