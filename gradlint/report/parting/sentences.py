"""Says in words where two runs part."""

from __future__ import annotations

import math

from gradlint.report import wording
from gradlint.report.parting import noise
from gradlint.report.parting.gaps import Gap, is_integer
from gradlint.report.parting.outcome import Parting, PartingKind
from gradlint.report.trace.records import Place, Setting

# With a size within this share of the distance, a difference is called a change of scale.
_MOSTLY_SCALE = 0.6
# A smaller change than this would be printed as a factor of 1.
_SMALLEST_SCALE = 1e-3
# Two unrelated tensors of one size are √2 times that size apart.
_UNRELATED = 1.0


def amount(gap: float) -> str:
    return wording.percent(gap) if gap >= 1e-4 else wording.error(gap)


def how(found: Gap, allowed: float | None = None) -> str:
    """Returns a predicate, such as "differs by 3%, where precision explains 0.02%"."""
    if math.isinf(found.distance):
        return f"is not finite in {'NEW' if found.ratio else 'OLD'}, and finite in the other"
    if found.ratio in (0, math.inf):
        return f"is all zeros in {'OLD' if found.ratio else 'NEW'}, and not in {'NEW' if found.ratio else 'OLD'}"
    if allowed is None or found.size_change > max(_MOSTLY_SCALE * found.distance, _SMALLEST_SCALE):
        said = f"is {found.ratio:.4g} times as large in NEW"
    elif found.distance >= _UNRELATED:
        return "has other values altogether, of about the same size" if found.size_change < 0.3 else "has other values"
    else:
        said = f"differs by {amount(found.distance)}"
    return said if allowed is None else f"{said}, where precision explains {amount(allowed)}"


def setting(value: Setting) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _module(place: Place) -> str:
    return f"call {place.call + 1} of {place.module}" if place.call else place.module


def tensor_name(place: Place, in_own_module: bool = False) -> str:
    if place.role == "loss":
        return "the loss"
    is_plain = place.label in ("input", "output") or place.label.startswith("argument ")
    label = place.label if is_plain else f"`{place.label}`"
    prefix = "the gradient of " if place.is_gradient else ""
    if in_own_module and not place.call:
        return f"{prefix}its {label}"
    return f"{prefix}{'the ' if label in ('input', 'output') else ''}{label} of {_module(place)}"


def _data(step: int, old: Place, new: Place, found: Gap | None, allowed: float | None) -> Parting:
    if found is None:
        said = f"has the shape {old.sketch.shape} in OLD and {new.sketch.shape} in NEW"
        if old.sketch.shape == new.sketch.shape:
            said = f"has {old.sketch.elements:,} elements in OLD's step and {new.sketch.elements:,} in NEW's"
    else:
        # Integers are scrambled before they are sketched, so their distance and their sizes mean nothing.
        said = "has other values" if is_integer(old.sketch) else how(found, allowed)
    message = wording.stated(f"{tensor_name(old)} {said}")
    is_like_chance = found is not None and (is_integer(old.sketch) or noise.size_factor(found) < noise.SIZE_FACTOR)
    if is_like_chance and old.draws != new.draws:
        message += " It follows other random draws, as it does if a loader shuffles with another seed."
    return Parting(PartingKind.DATA, step, message, is_like_chance=is_like_chance)


def at_place(step: int, old: Place, new: Place, found: Gap | None, allowed: float | None) -> Parting:
    """Blames the code that made this tensor. `allowed` is None where only sizes were compared."""
    if old.role == "data" or found is None:
        return _data(step, old, new, found, allowed)
    module, is_own_work = old.maker, old.maker == old.module
    said = f"{tensor_name(old, is_own_work)} {'has other values' if is_integer(old.sketch) else how(found, allowed)}."
    if old.is_gradient:
        where = f"the backward of {module}" if module else "the backward of the loss, or of other code outside modules"
        return Parting(PartingKind.BACKWARD, step, f"In {where}, {said}", module)
    where = f"the forward of {module}" if module else "code outside all modules"
    # Even from the same state, a draw fills a tensor in the order of its memory, and in a way of its device's own.
    has_drawn = old.draws is not None or new.draws is not None
    keeps_size = is_integer(old.sketch) or found.size_change < found.distance / 2
    if has_drawn and allowed is not None and math.isfinite(found.distance) and (keeps_size or old.draws != new.draws):
        if old.draws is None or new.draws is None:
            cause = f"Only {'NEW' if old.draws is None else 'OLD'} draws random numbers in {where}"
        elif old.draws == new.draws:
            cause = f"Random numbers are drawn in {where}, from the same state but to another effect"
            said += " Another layout or kernel does that, and so would a fault there. Compare without dropout to tell."
        else:
            cause = f"Other random numbers are drawn in {where}"
        return Parting(PartingKind.RANDOM_DRAWS, step, f"{cause}: {said}", module, is_like_chance=True)
    return Parting(PartingKind.FORWARD, step, f"In {where}, {said}", module)
