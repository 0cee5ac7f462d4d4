"""Chooses which levels of the axes to run for a probe: each one alone, and every pair."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import cycle

from gradlint.call import draws
from gradlint.call.workload import Workload
from gradlint.probes import Probe
from gradlint.scan.axes import HIGHER_ORDER, sizes
from gradlint.scan.axes.pairs import covering_rows
from gradlint.scan.axes.rewrite import REPEATS, VALUES, applies

Row = tuple[Probe, dict[str, str]]
# These levels get rows of their own, after all the others. A new level among the others would change most of the
# pairwise rows, and with them the ids that baselines and the default profile name.
_APPENDED_LEVELS = ("padded",)


def _layouts(rank: int) -> list[str]:
    needed = {"transposed": 2, "channels_last": 4, "sliced": 1, "offset": 1, "padded": 2}
    return [layout for layout, least in needed.items() if rank >= least]


def _levels(workloads: Sequence[Workload], axes: Collection[str]) -> dict[str, list[str]]:
    """Returns the levels of each axis that rewrites the workload, as opposed to its sizes."""
    inputs = {name: declared for workload in reversed(workloads) for name, declared in workload.inputs.items()}
    differentiated = workloads[0].differentiated
    levels: dict[str, list[str]] = {}
    if "layout" in axes:
        for name, declared in inputs.items():
            free = declared.draw is draws.normal and not declared.weight and len(declared.shape) >= 2
            levels[f"{name}.layout"] = _layouts(len(declared.shape))
            if free and differentiated:
                levels[f"{name}.layout"].append("expanded")
        if differentiated:
            # The output's rank is not declared. A layout that it is too small for leaves it dense.
            rank = max(2, *(len(declared.shape) for declared in inputs.values()))
            levels["grad_output.layout"] = [*_layouts(rank), "constant"]
    trained = [name for name, declared in inputs.items() if declared.grad]
    if "requires_grad" in axes and len(trained) > 1:
        kinds = ("only", "not") if len(trained) == 3 else ("only",)
        levels["requires_grad"] = [f"{kind}-{name}" for kind in kinds for name in trained]
    if "values" in axes:
        levels["values"] = list(VALUES)
    if "history" in axes:
        levels["history"] = ["dirty"]
    if "repeat" in axes:
        levels["repeat"] = [str(REPEATS)]
    if "autocast" in axes and differentiated:
        levels["autocast"] = ["on"]
    return {axis: found for axis, found in levels.items() if found}


class _Chooser:
    def __init__(self, variants: Sequence[Mapping[str, Probe]], movable: Sequence[str], axes: Collection[str]) -> None:
        self.variants, self.movable, self.axes = variants, movable, axes
        self.dtypes = list(dict.fromkeys(dtype for variant in variants for dtype in variant))
        levels = _levels([next(iter(variant.values())).workload() for variant in variants], axes)
        self.levels = {axis: [one for one in found if one not in _APPENDED_LEVELS] for axis, found in levels.items()}
        self.appended = {axis: [one for one in found if one in _APPENDED_LEVELS] for axis, found in levels.items()}
        self.tiled = movable if "tile" in axes else ()
        # A probe with several ranks gets fewer rows: it takes every core, and other probes cover its kernels.
        self.single = self.probe(0, 0).ranks == 1
        self.shrunk: dict[tuple[int, int], Probe] = {}
        self.lengths = {(name, kind): cycle(all) for name in movable for kind, all in sizes.TILES.items()}

    def probe(self, variant: int, dtype: int) -> Probe:
        """Returns a variant in a dtype.

        Both indices wrap around, and a variant without that dtype uses one of its own.
        """
        by_dtype = self.variants[variant % len(self.variants)]
        return by_dtype.get(self.dtypes[dtype % len(self.dtypes)]) or list(by_dtype.values())[dtype % len(by_dtype)]

    def small(self, variant: int, dtype: int) -> Probe:
        """Returns the variant shrunk to a small size, because the axes make many cases of it."""
        if (variant, dtype) not in self.shrunk:
            self.shrunk[variant, dtype] = sizes.shrunk(self.probe(variant, dtype), self.tiled, sizes.SMALL_CASE)
        return self.shrunk[variant, dtype]

    def alone(self, levels: Mapping[str, list[str]]) -> Iterator[Row]:
        """Yields each level with nothing else changed, so that a finding names its trigger exactly."""
        turn = 0
        for axis, found in levels.items():
            by_dtype = axis == "autocast" or (axis == "values" and self.single)
            # A half-precision kernel often converts its input first, which makes it dense.
            always = [0] if axis.endswith(".layout") and self.single else []
            for level in found:
                turn += 1
                for dtype in range(len(self.dtypes)) if by_dtype else [*always, turn]:
                    yield self.small(0, dtype), {axis: level}

    def _level_counts(self, levels: Mapping[str, list[str]]) -> tuple[int, ...]:
        tiles = [1 + len(sizes.TILES)] * len(self.tiled)
        return len(self.variants), len(self.dtypes), *tiles, *(1 + len(found) for found in levels.values())

    def paired(self, levels: Mapping[str, list[str]], covered: Mapping[str, list[str]] | None = None) -> Iterator[Row]:
        """Yields rows with every pair of settings, except the pairs that the rows of `covered` have."""
        kinds = list(sizes.TILES)
        rows = covering_rows(self._level_counts(levels), self._level_counts(covered) if covered else ())
        for turn, (variant, dtype, *row) in enumerate(rows):
            moved = [(name, kinds[at - 1]) for name, at in zip(self.tiled, row, strict=False) if at]
            # The order rotates, because `tiled` is sure to resize only the first dimension.
            moved = moved[turn % len(moved) :] + moved[: turn % len(moved)] if moved else []
            probe = sizes.tiled(self.small(variant, dtype), {key[0]: next(self.lengths[key]) for key in moved})
            chosen = zip(levels.items(), row[len(self.tiled) :], strict=True)
            yield probe, {axis: found[at - 1] for (axis, found), at in chosen if at}

    def long(self) -> Iterator[Row]:
        """Yields the cases with one long dimension.

        They are slow, so each tries only one variant and one other axis.
        """
        others = [{axis: level} for axis, found in self.levels.items() for level in found if axis != "values"]
        # A constant grad_output is left out: a long float32 sum of equal terms drifts in any kernel.
        beside = cycle([{}, *(axes for axes in others if "constant" not in axes.values())])
        halves = [index for index, dtype in enumerate(self.dtypes) if dtype != "float32"] or [0]
        for turn, name in enumerate(self.movable):
            wanted = []
            if "long_sum" in self.axes:
                wanted += [(0, dtype, sizes.LONG, {"values": "one-signed"}) for dtype in halves]
            if "long_sum" in self.axes and len(self.variants) > 1:
                wanted.append((turn + 1, turn, sizes.LONG, {"values": "positive", **next(beside)}))
            if "threshold" in self.axes:
                wanted += [
                    (0, 0, sizes.THRESHOLD, next(beside)),
                    (turn, halves[turn % len(halves)], sizes.THRESHOLD, {}),
                ]
            for variant, dtype, length, axes in wanted:
                if probe := sizes.stretched(self.probe(variant, dtype), name, length, self.movable):
                    yield probe, axes

    def eager(self) -> Iterator[Row]:
        yield from self.alone(self.levels)
        yield from self.long()
        if self.levels and self.single:
            yield from self.paired(self.levels)
        if self.tiled:
            # Any odd layout sends a kernel down its slow path, so sizes meet the fast one in rows of their own.
            yield from self.paired({})
        yield from self.alone(self.appended)
        if self.levels and self.single:
            joined = {axis: found + self.appended[axis] for axis, found in self.levels.items()}
            yield from self.paired(joined, self.levels)

    def compiled(self) -> Iterator[Row]:
        """Yields few compiled cases, since each takes seconds: one for each variant and dtype, and one with a sum."""
        for variant in range(len(self.variants)):
            yield self.probe(variant, 0), {"compile": "on"}
        layouts = [axis for axis in self.levels if axis.endswith(".layout")]
        for dtype in range(1, len(self.dtypes)):
            axis = layouts[-(dtype % 2)] if layouts else None
            odd = sizes.tiled(self.probe(0, dtype), dict.fromkeys(self.movable[dtype - 1 :: 2], 33))
            yield odd, {"compile": "on"} | ({axis: self.levels[axis][dtype % len(self.levels[axis])]} if axis else {})
        yield self.probe(0, 0), {"compile": "on", "then": "sum"}

    def higher_order(self, axis: str) -> Iterator[Row]:
        """Yields small cases: one for each variant and dtype, one with exact zeros, and one with a strided input."""
        for variant in range(len(self.variants)):
            yield self.smallest(variant, 0), {axis: "on"}
        for dtype in range(1, len(self.dtypes)):
            yield self.smallest(0, dtype), {axis: "on"}
        default = self.smallest(0, 0)
        yield default, {axis: "on", "values": "zeros"}
        name, declared = next(item for item in default.workload().inputs.items() if item[1].grad)
        for layout in _layouts(len(declared.shape))[:1]:
            yield default, {axis: "on", f"{name}.layout": layout}

    def smallest(self, variant: int, dtype: int) -> Probe:
        """Returns the variant at a small size, whether or not the `tile` axis is on."""
        return sizes.shrunk(self.probe(variant, dtype), self.movable, sizes.SMALL_CASE)

    def largest(self, elements: int) -> Iterator[Row]:
        grown = (sizes.largest(self.probe(0, 0), name, elements) for name in self.movable)
        if probe := next(filter(None, grown), None):
            yield probe, {}


def choose(
    variants: Sequence[Mapping[str, Probe]], movable: Sequence[str], axes: Collection[str], most_elements: int
) -> Iterator[Row]:
    """Yields the rows for one target. Each variant maps its dtypes to the probe, and the first is the default one."""
    chooser = _Chooser(variants, movable, axes)
    default = chooser.probe(0, 0)
    rows = [] if default.needs_compiler else list(chooser.eager())
    if "compile" in axes and (default.needs_compiler or default.workload().differentiated):
        rows += chooser.compiled()
    if "largest" in axes and not default.needs_compiler:
        rows += chooser.largest(most_elements)
    if chooser.single and default.workload().differentiated and not default.needs_compiler:
        rows += [row for axis in HIGHER_ORDER if axis in axes for row in chooser.higher_order(axis)]
    for probe, chosen in rows:
        workload = probe.workload()
        yield probe, {axis: level for axis, level in chosen.items() if applies(workload, probe.dtype, axis, level)}
