"""Describes the user's example as a probe, so that the scan's own code chooses the cases of a sweep."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from math import prod
from typing import Any

from pydantic import create_model

from gradlint.call import draws
from gradlint.call.workload import Input, Workload
from gradlint.checking.sweep import special
from gradlint.checking.sweep.example import Example, Lengths
from gradlint.dtypes import DTYPES
from gradlint.errors import InputError, unknown
from gradlint.probes import Probe, size
from gradlint.results import Case
from gradlint.scan.axes import EAGER, HIGHER_ORDER
from gradlint.scan.axes.choose import choose
from gradlint.scan.axes.sizes import LONG, SMALL_CASE
from gradlint.scan.cases import make_case
from gradlint.scan.config.values import plain

SIZE_AXES = ("tile", "threshold", "long_sum")
DEFAULT_AXES = (*(axis for axis in EAGER if axis != "autocast"), special.AXIS, *HIGHER_ORDER)
# A native kernel that takes its dtype for granted would read past its memory, so this axis runs only when it is named.
AXES = (*DEFAULT_AXES, "dtype")
# The layouts and gradients of this many tensors are varied, and this many sizes. A model has hundreds.
_MOST_VARIED = 6
# Most cases have few rows, since a kernel often starts a program for each.
_FEW_ROWS = 4
# Each long sum is also tried at this length, for which a slow function has time.
SHORTER_SUM = 1_025


def chosen_axes(sweep: bool | str | Iterable[str]) -> tuple[str, ...]:
    """Reads the argument `sweep`. Raises InputError for an axis that does not exist."""
    if isinstance(sweep, bool) or sweep is None:
        return DEFAULT_AXES if sweep else ()
    names = sweep.split(",") if isinstance(sweep, str) else list(sweep) if isinstance(sweep, Iterable) else [sweep]
    for name in names:
        if not isinstance(name, str):
            raise InputError(f"sweep must be True, False or a list of axes, not {sweep!r}")
        if plain(name) not in AXES:
            raise InputError(f"sweep: {unknown('axis', name, AXES)}")
    return tuple(map(plain, names))


def small_sizes(example: Example, refuses: Callable[[Lengths], bool]) -> tuple[dict[int, int], dict[int, int]]:
    """Halves the example's leading sizes, and then any, largest first, until a case is small or the function refuses.

    Returns the small length of each size that can move, and the least length of each that the function stopped.
    """
    lengths = {length: length for length in list(example.sizes)[:_MOST_VARIED]}
    least: dict[int, int] = {}

    def elements() -> int:
        return sum(prod(example.shape(name, lengths)) for name in example.tensors)

    def shrinkable() -> list[int]:
        free = [old for old, new in lengths.items() if old not in least and new > 2]
        leading = [old for old in free if old not in widths and lengths[old] >= 2 * _FEW_ROWS]
        return leading or (free if elements() > SMALL_CASE else [])

    widths = {tensor.shape[-1] for tensor in example.tensors.values() if tensor.dim() and tensor.requires_grad}
    while free := shrinkable():
        old = max(free, key=lengths.__getitem__)
        halved = max(lengths[old] // 2, 2)
        if refuses(lengths | {old: halved}):
            least[old] = lengths[old]
        else:
            lengths[old] = halved
    # A size that can neither shrink nor grow would only make skips of the other axes' cases.
    for old in [old for old, new in lengths.items() if new == old]:
        if refuses(lengths | {old: 2 * old}) and (old in least or refuses(lengths | {old: old // 2})):
            del lengths[old]
    return lengths, least


def _declared(example: Example, name: str, lengths: Lengths, dtype: str, is_weight: bool) -> Input:
    """Only a draw that is `draws.normal` is rewritten by the value axes. Any other stands for the example's values."""
    tensor = example.tensors[name]
    own_dtype = str(tensor.dtype).removeprefix("torch.")
    draw = draws.normal if name in example.unconstrained else example.values
    shape = example.shape(name, lengths)
    return Input(shape, draw, None if own_dtype == dtype else own_dtype, tensor.requires_grad, is_weight)


def probe_for(
    example: Example, name: str, dtype: str, lengths: Lengths, least: Lengths, weights: Collection[str]
) -> type[Probe]:
    """Returns a probe whose params are the sizes that can move. Its workloads only declare tensors, and cannot run."""
    # The value axes rewrite the first input.
    varied = list(dict.fromkeys([*example.unconstrained[:1], *example.tensors]))[:_MOST_VARIED]

    class Swept(Probe):
        def workload(self) -> Workload:
            moved = {old: getattr(self, example.sizes[old]) for old in lengths}
            inputs = {each: _declared(example, each, moved, dtype, each in weights) for each in varied}
            others = sum(prod(example.shape(each, moved)) for each in example.tensors if each not in inputs)
            return Workload(NotImplemented, inputs, {"lengths": moved}, scratch=others)

    fields: dict[str, Any] = {
        example.sizes[old]: (int, size(new, "", least=least.get(old, 1))) for old, new in lengths.items()
    }
    probe = create_model("Swept", __base__=Swept, **fields)
    probe.name, probe.targets, probe.dtypes = "check", (name,), tuple(dict.fromkeys((dtype, *DTYPES)))
    return probe


def _urgency(probe: Probe, axes: Mapping[str, str]) -> tuple[int, int]:
    """Sorts the cases so that a sweep which runs out of time has tried each setting, and the smaller cases first."""
    fields = type(probe).model_fields
    lengths = [length for name in probe.size_names() if (length := getattr(probe, name)) != fields[name].default]
    longest = max(lengths, default=0)
    if longest >= SHORTER_SUM:
        return (2 if longest <= LONG else 4), longest
    if not lengths and len(axes) <= 2:
        return 0, 0
    return (3 if axes else 1), probe.workload().elements


def cases_of(probe: type[Probe], example: Example, axes: Sequence[str]) -> list[Case]:
    """Returns the cases of a sweep. Each setting comes alone before any pair of them."""
    dtypes = probe.dtypes if "dtype" in axes else probe.dtypes[:1]
    by_dtype: Mapping[str, Probe] = {dtype: probe(target=probe.targets[0], dtype=dtype) for dtype in dtypes}
    default = by_dtype[dtypes[0]]
    rows = [(each, dict[str, str]()) for each in by_dtype.values()]
    rows += choose([by_dtype], probe.size_names(), [axis for axis in axes if axis in EAGER], 0)
    if "layout" in axes:
        # Attention code splits heads with `view(batch, length, heads, -1).transpose(1, 2)`.
        four_d = [name for name, declared in default.workload().inputs.items() if len(declared.shape) == 4]
        each = [{f"{name}.layout": "head_transposed"} for name in (*four_d, "grad_output") if four_d]
        rows += [(default, chosen) for chosen in (*each, {axis: level for one in each for axis, level in one.items()})]
    for long, axes_of_long in list(rows):
        if shorter := {name: SHORTER_SUM for name in probe.size_names() if getattr(long, name) == LONG}:
            rows.append((long.model_copy(update=shorter), axes_of_long))
    points = special.levels(example.tensors)
    if special.AXIS in axes:
        rows += [(default, {special.AXIS: level}) for level in points]
    for axis in (axis for axis in HIGHER_ORDER if axis in axes):
        rows += [(each, {axis: "on"}) for each in by_dtype.values()]
        rows += [
            (default, {axis: "on", special.AXIS: level}) for level in points if level.startswith(special.SOME_ZEROS)
        ]
    in_order = sorted(rows, key=lambda row: _urgency(*row))
    return list({case.id: case for case in (make_case(*row) for row in in_order)}.values())
