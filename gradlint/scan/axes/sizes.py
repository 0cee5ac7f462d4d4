"""The size axes, which move the params that a probe marks as dimensions."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from gradlint.probes import Probe

# Around the widths of vectors, warps and tiles. The last multiples are not powers of two.
TILES = {
    "one": (1,),
    "below": (7, 31, 127, 15, 63),
    "at": (16, 64, 8, 128, 32, 24, 192),
    "above": (33, 9, 65, 17, 129),
}
# bfloat16 stops counting at 256 and float16 at 2,048, in each of two threads' shares.
LONG = 4_611
# Past 2^15, 2^16 and float16's largest value.
THRESHOLD = 65_601

# The most elements in a case, so that a scan stays quick.
SMALL_CASE = 20_000
LARGE_CASE = 300_000
# A probe that cannot shrink to LARGE_CASE beside its long dimension may have this many.
LARGEST_CASE = 1_200_000


def resized(probe: Probe, sizes: Mapping[str, int]) -> Probe | None:
    """Returns the probe at these sizes, or None if it refuses them."""
    try:
        return type(probe)(**{**vars(probe), **sizes})
    except ValueError:
        return None


def tiled(probe: Probe, sizes: Mapping[str, int]) -> Probe:
    """Applies as many of `sizes` as the probe accepts while the case stays small. The first may make it larger."""
    limit = max(SMALL_CASE, probe.workload().elements)
    for index, (name, length) in enumerate(sizes.items()):
        moved = resized(probe, {name: length})
        if moved is not None and moved.workload().elements <= (limit if index else max(limit, LARGE_CASE)):
            probe = moved
    return probe


def shrunk(probe: Probe, movable: Collection[str], elements: float) -> Probe:
    """Halves dimensions, largest first, until the probe has at most `elements` or refuses to shrink."""
    names = list(movable)
    while names and probe.workload().elements > elements:
        largest = max(names, key=vars(probe).__getitem__)
        now = getattr(probe, largest)
        # Not down to 1, which makes many ops trivial.
        smaller = resized(probe, {largest: max(now // 2, 2)}) if now > 2 else None
        if smaller is None:
            names.remove(largest)
        else:
            probe = smaller
    return probe


def stretched(probe: Probe, name: str, length: int, movable: Collection[str]) -> Probe | None:
    """Sets one dimension to `length`, and shrinks the others to keep the case quick."""
    found = resized(probe, {name: length})
    if found is not None:
        found = shrunk(found, [other for other in movable if other != name], LARGE_CASE * length / THRESHOLD)
    return found if found is not None and found.workload().elements <= LARGEST_CASE else None


def largest(probe: Probe, name: str, elements: int) -> Probe | None:
    """Sets one dimension just past the largest power of two at which the case has at most `elements`."""
    for power in range(40, 16, -1):
        found = resized(probe, {name: 2**power + 1})
        if found is not None and found.workload().elements <= elements:
            return found
    return None
