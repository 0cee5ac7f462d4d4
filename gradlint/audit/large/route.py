"""Chooses how a call of a torch function is copied and judged, by its size."""

from __future__ import annotations

from collections.abc import Iterable

from gradlint.audit.capture.copies import BYTES_TO_JUDGE, Capture, MemoryLimit, bytes_to_copy
from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.capture.piece import Piece
from gradlint.audit.large.chunks import ShareCapture, chunks_of, elements_of
from gradlint.audit.large.sketches import SketchedCapture, blocks_of
from gradlint.call.replay import Named
from gradlint.device.float64 import has_sound_float64
from gradlint.device.generators import GeneratorStates
from gradlint.errors import Unsupported
from gradlint.op_rules.arithmetic import RECURRENT
from gradlint.op_rules.products import product_of

# A chunk has about this many elements, in and out. The host is fastest on those that stay in its cache.
CHUNK, DEVICE_CHUNK = 1 << 19, 1 << 22


def _chunk_size(call: Invocation, memory: int) -> int:
    on_device = call.device.type != "cpu" and has_sound_float64(call.device)
    return min(DEVICE_CHUNK if on_device else CHUNK, memory // BYTES_TO_JUDGE // 2)


def fits_whole(capture: Capture, memory: int) -> bool:
    """Returns whether the oracle can take all of a capture at once, in this many bytes."""
    results = capture.outputs or capture.grad_outputs
    return capture.is_whole and elements_of(capture.call, capture.inputs, results) * BYTES_TO_JUDGE <= memory


def capture_for(
    call: Invocation, inputs: Named, outputs: Named, memory: MemoryLimit, generators: GeneratorStates | None, turn: int
) -> Capture:
    """Copies a whole call if it can. `turn` chooses among the shares of one that cannot be."""
    arguments = (call, inputs, outputs, memory, generators)
    if elements_of(call, inputs, outputs) * BYTES_TO_JUDGE > memory.limit and (product := product_of(call)):
        return SketchedCapture(*arguments, product=product)
    if bytes_to_copy(call, inputs, outputs) > memory.limit:
        return ShareCapture(*arguments, turn=turn, size=_chunk_size(call, memory.limit))
    return Capture(*arguments)


def pieces_of(capture: Capture, memory: int) -> Iterable[Piece] | None:
    """Returns the pieces in which to judge a capture, or None if it is small. Finding them may raise Unsupported."""
    if isinstance(capture, ShareCapture | SketchedCapture):
        if capture.obstacle:
            raise Unsupported(capture.obstacle)
        return capture.pieces()
    size = _chunk_size(capture.call, memory)
    if elements_of(capture.call, capture.inputs, capture.outputs) <= 2 * size:
        return None
    # All chunks of an RNN share its weights, so chunks cost several times what the whole does.
    if capture.call.name in RECURRENT and fits_whole(capture, memory):
        return None
    product = product_of(capture.call)
    return blocks_of(capture, product, memory) if product else chunks_of(capture, size)
