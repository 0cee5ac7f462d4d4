"""Judges the pieces of a large call, and joins their verdicts into one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from gradlint.audit.capture.copies import BYTES_TO_JUDGE, TOO_BIG, Capture
from gradlint.audit.capture.piece import Piece, call_of
from gradlint.call.call import Call, Run
from gradlint.call.tensors import drawn_grad_output
from gradlint.errors import Unsupported
from gradlint.oracle.judge import Verdict, judge
from gradlint.results import FINDINGS, Comparison

_UNSPLIT = "it is too big for the memory limit (--memory), and its parts do not give what the whole does"
# Pieces that cannot be judged are a note on a pass while they hold less than this share of each tensor.
_MOST_UNJUDGED = 0.5


def _joined(judged: list[tuple[float, tuple[Comparison, ...]]]) -> tuple[Comparison, ...]:
    """Returns each tensor's worst comparison, with the share of its elements that passed in any piece."""
    worst: dict[str, Comparison] = {}
    examined, resolutions = Counter[str](), dict[str, float]()
    for share, comparisons in judged:
        for found in comparisons:
            candidates = (worst.get(found.name, found), found)
            worst[found.name] = min(candidates, key=lambda each: (each.status == "skip", each.severity))
            examined[found.name] += share * (found.examined or 0)  # type: ignore[assignment]
            if found.resolution:
                resolutions[found.name] = max(resolutions.get(found.name, 0), found.resolution)
    for name, found in worst.items():
        if found.status == "pass":
            seen = {"examined": min(round(examined[name], 9), 1.0), "resolution": resolutions.get(name)}
            worst[name] = found.model_copy(update=seen)
    return tuple(worst.values())


def _run_again(call: Call, observed: Run) -> tuple[Call, Run]:
    given = {name: t if t.any() else drawn_grad_output(name, t) for name, t in observed.grad_outputs.items()}
    call = replace(call, grad_output=lambda name, output: given.get(name))
    return call, call.run()


def verdict_on_pieces(capture: Capture, pieces: Iterable[Piece], memory: int, *, rerun: bool = False) -> Verdict:
    """Returns the verdict on the first piece that fails, or else on them all.

    With `rerun`, each piece is run again by itself, with a drawn gradient in place of zeros, and is judged on that.
    """
    verdicts: list[tuple[float, Verdict]] = []
    for piece in pieces:
        # A piece has only some of a call's gradients, and so needs about half as much for each element.
        if piece.values.elements * BYTES_TO_JUDGE > 2 * memory:
            raise Unsupported(TOO_BIG)
        call, observed = call_of(capture, piece)
        if not (observed.outputs or observed.gradients):
            continue
        verdict = judge(*(_run_again(call, observed) if rerun else (call, observed)))
        if verdict.status in FINDINGS:
            if not piece.is_certain and any(output.status in FINDINGS for output in verdict.outputs):
                raise Unsupported(_UNSPLIT)
            verdict = replace(
                verdict, message=f"{verdict.message}, in {piece.place}" if piece.place else verdict.message
            )
        verdicts.append((piece.share, verdict))
        if verdict.status == "fail" and piece.is_certain and piece.share < 1:
            break
    if not verdicts:
        raise Unsupported(TOO_BIG)

    gradients = _joined([(share, verdict.gradients) for share, verdict in verdicts])
    outputs = _joined([(share, verdict.outputs) for share, verdict in verdicts])
    by_status = {verdict.status: verdict for _, verdict in reversed(verdicts)}
    worst = by_status.get("fail") or by_status.get("warn") or by_status.get("pass") or by_status["skip"]
    if worst.status == "pass" and (skipped := by_status.get("skip")):
        wanted = Counter[str]()
        for share, verdict in verdicts:
            wanted.update({found.name: share for found in verdict.gradients or verdict.outputs})
        seen = {found.name: found.examined or 0 for found in (*outputs, *gradients)}
        if any(seen[name] < (1 - _MOST_UNJUDGED) * share for name, share in wanted.items()):
            worst = skipped
        else:
            worst = worst.noting(f"in some of its chunks, {skipped.message}")
    return replace(worst, gradients=gradients, outputs=outputs)
