"""Draws faults of every kind for one target of a probe.

A fault has a trigger, which is a conjunction of conditions, and an effect on one tensor. Its kind gives the effect and
the conditions that define it. As in public reports, most need one or two more: a dtype, an option, the fast path.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from benchmarks.planted_faults import effects, triggers
from benchmarks.planted_faults.traits import GRAD_OUTPUT, Traits

# A function of triggers.py or effects.py, followed by the arguments that it takes after the common ones.
Bound = tuple[Any, ...]
HALF = ("float16", "bfloat16")
WIDTHS = (8, 16, 32, 64, 128)
STRIDES = (
    "non-contiguous",
    "unaligned",
    "stride 0",
    "gaps",
    "inner stride",
    "column-major",
    "channels-last",
    "padded rows",
)
# The shares of the faults that have no further condition, one and two.
FURTHER_CONDITIONS = (0.35, 0.45, 0.2)


@dataclass(frozen=True)
class Fault:
    kind: str
    trigger: tuple[Bound, ...]
    effect: Bound
    # The tensor that it spoils, as in Traits.results.
    result: tuple[str, str]


class Vocabulary:
    """Draws the names that the cases of one target have. A draw from an empty list raises IndexError."""

    def __init__(self, cases: Sequence[Traits], random: Random) -> None:
        self.random, self.plain = random, cases[0]
        self.dtypes = sorted({case.dtype for case in cases})
        self.tensors = sorted({name for case in cases for name in case.tensors})
        self.floats = sorted({name for case in cases for name, tensor in case.tensors.items() if tensor.is_float})
        self.trained = sorted({name for case in cases for name, t in case.tensors.items() if t.requires_grad})
        self.results = sorted({result for case in cases for result in case.results})
        self.sizes = list(self.plain.sizes)
        settings = sorted({setting for case in cases for setting in case.options.items()}, key=repr)
        self.changed_options = [(name, value) for name, value in settings if value != self.plain.options[name]]
        self.options = [(name, value) for name, value in settings if name in dict(self.changed_options)]
        self.is_refused_on_gpu = not all(case.runs_on_gpu for case in cases)

    def pick(self, *choices: Any) -> Any:
        return self.random.choice(choices)

    def size(self) -> str:
        return self.pick(*self.sizes)

    def operand(self) -> str:
        """Draws one of the two tensors whose values a model cannot choose: the data, and its gradient."""
        first = next(iter(self.plain.tensors))
        return self.pick(*(name for name in (first, GRAD_OUTPUT) if name in self.floats))

    def result(self) -> tuple[str, str]:
        """Draws a gradient four times in five, where there are any."""
        gradients = [result for result in self.results if result[0] == "gradients"]
        return self.pick(*(gradients if gradients and self.random.random() < 0.8 else self.results))

    def any_effect(self) -> Bound:
        return self.pick(
            (effects.scaled, 0.5),
            (effects.scaled, 1.03),
            (effects.tile_scaled, 16, 0.0),
            (effects.tile_unwritten, 1),
        )


# Returns the defining conditions and the effect of one fault.
Family = Callable[[Vocabulary], tuple[list[Bound], Bound]]


def low_precision_sum(names: Vocabulary) -> tuple[list[Bound], Bound]:
    in_half = (triggers.dtype_in, *names.pick(HALF, HALF[:1], HALF[1:]))
    form = names.pick("any sum", "one sum", "one sum", "saved mean", "float32 through half")
    if form == "any sum":
        return [in_half], (effects.half_precision_sum,)
    if form == "one sum":
        return [in_half, (triggers.size_over, names.size(), names.pick(256, 2048))], (effects.half_precision_sum,)
    if form == "saved mean":
        return [in_half], (effects.mean_rounded, names.operand())
    return [(triggers.dtype_in, "float32")], (effects.result_rounded, names.pick(*HALF))


def layout(names: Vocabulary) -> tuple[list[Bound], Bound]:
    name = names.pick(*names.tensors)
    misread = (effects.strides_ignored, name)
    effect = names.pick(misread, misread, (effects.written_transposed,), names.any_effect())
    return [(triggers.has_strides, name, names.pick(*STRIDES))], effect


def tile_remainder(names: Vocabulary) -> tuple[list[Bound], Bound]:
    size, width = names.size(), names.pick(*WIDTHS)
    condition = names.pick(
        (triggers.has_remainder, size, width),
        (triggers.has_remainder, size, width),
        (triggers.size_modulo, size, width, 0),
        (triggers.size_modulo, size, width, names.pick(1, width // 2, width - 1)),
        (triggers.size_under, size, width),
        (triggers.size_over, size, width),
        (triggers.size_is, size, 1),
        (triggers.sizes_differ, size, names.size()),
    )
    return [condition], names.pick((effects.tail_dropped, size, width), names.any_effect())


def size_threshold(names: Vocabulary) -> tuple[list[Bound], Bound]:
    size, limit = names.size(), names.pick(1024, 4096, 2**15, 2**16 - 1)
    if names.random.random() < 0.25:
        return [(triggers.elements_over, names.pick(*names.tensors), names.pick(2**15, 2**16))], names.any_effect()
    return [(triggers.size_over, size, limit)], names.pick((effects.dropped_past, size, limit), names.any_effect())


def formula(names: Vocabulary) -> tuple[list[Bound], Bound]:
    effect = names.pick((effects.grad_output_ignored,), (effects.scaled, 1.002), names.any_effect())
    if not names.changed_options or names.random.random() < 0.25:
        return [], effect
    option, value = names.pick(*names.changed_options)
    return [(triggers.option_is, option, value)], names.pick((effects.option_ignored, option), effect)


def value_range(names: Vocabulary) -> tuple[list[Bound], Bound]:
    name, most, least = names.operand(), names.pick(10.0, 88.0, 65504.0), names.pick(2.0**-5, 2.0**-14, 2.0**-40)
    return names.pick(
        ([(triggers.peak_over, name, most)], names.pick((effects.saturated, name, most), (effects.tile_unwritten, 1))),
        ([(triggers.peak_under, name, 4 * least)], (effects.flushed, name, least)),
        ([(triggers.has_zeros, name)], names.any_effect()),
        ([(triggers.mean_over_std, name, names.pick(2.0, 8.0))], names.any_effect()),
    )


def masked_rows(names: Vocabulary) -> tuple[list[Bound], Bound]:
    condition = names.pick((triggers.has_masked_row,), (triggers.has_mask,))
    return [condition], names.pick((effects.tile_unwritten, 8), (effects.stale_tile, 8))


def stale_state(names: Vocabulary) -> tuple[list[Bound], Bound]:
    conditions = [(triggers.after_another_shape,)]
    if len(names.trained) > 1:
        conditions += [(triggers.is_frozen, names.pick(*names.trained)), (triggers.has_one_gradient,)]
    effect = names.pick((effects.tile_unwritten, 8), (effects.stale_tile, 8), (effects.scaled, 0.0))
    return [names.pick(*conditions)], effect


def race(names: Vocabulary) -> tuple[list[Bound], Bound]:
    condition = names.pick(
        (triggers.on_a_later_run,),
        (triggers.by_chance, names.pick(0.1, 0.3), names.random.randrange(8)),
        (triggers.elements_over, names.pick(*names.tensors), names.pick(512, 4096)),
    )
    return [condition], names.pick((effects.tile_scaled, 32, 2.0), (effects.tile_scaled, 4, 0.5))


def wrong_step(names: Vocabulary) -> tuple[list[Bound], Bound]:
    option, value = names.pick(*names.options)
    effect = names.pick((effects.option_ignored, option), (effects.scaled, 0.0), (effects.scaled, 1.03))
    return [(triggers.option_is, option, value)], effect


def distributed(names: Vocabulary) -> tuple[list[Bound], Bound]:
    condition = names.pick((triggers.ranks_over, names.pick(1, 2)), (triggers.has_uneven_shards, names.size()))
    return [condition], names.pick((effects.first_shard_weighted, names.pick(0.0, 1.1)), (effects.scaled, 0.5))


FAMILIES: dict[str, Family] = {
    "low-precision sum": low_precision_sum,
    "layout": layout,
    "tile remainder, special shape": tile_remainder,
    "size threshold": size_threshold,
    "formula, ignored option": formula,
    "value range": value_range,
    "masked rows": masked_rows,
    "stale state": stale_state,
    "race, duplicated work": race,
    "optimizer, GradScaler": wrong_step,
    "distributed": distributed,
}


def _further_condition(names: Vocabulary) -> Bound:
    form = names.random.choices(("dtype", "fast path", "option", "size", "strides", "autocast"), (7, 4, 4, 2, 2, 1))[0]
    if form == "dtype":
        return triggers.dtype_in, *names.pick(HALF, *((dtype,) for dtype in names.dtypes))
    if form == "option" and names.options:
        return triggers.option_is, *names.pick(*names.options)
    if form == "size":
        size, width = names.size(), names.pick(*WIDTHS[:3])
        return names.pick((triggers.size_over, size, width), (triggers.size_modulo, size, width, 0))
    if form == "strides":
        name = names.pick(*names.tensors)
        return names.pick((triggers.is_dense, name), (triggers.has_strides, name, "non-contiguous"))
    return (triggers.under_autocast,) if form == "autocast" else (triggers.on_fast_path,)


def drawn(cases: Sequence[Traits], seed: str, count: int, families: Mapping[str, Family] = FAMILIES) -> list[Fault]:
    """Draws `count` faults for each kind that the target can have. `cases` begins with its plain case.

    Some of the faults fire in no case, because their conditions contradict each other or no case meets them.
    """
    names = Vocabulary(cases, Random(seed))
    applies = {"optimizer, GradScaler": names.plain.is_step, "distributed": names.plain.ranks > 1}
    faults = []
    for kind in [kind for kind in families if applies.get(kind, True)] * count:
        try:
            trigger, effect = families[kind](names)
            further = names.random.choices(range(len(FURTHER_CONDITIONS)), FURTHER_CONDITIONS)[0]
            trigger += [_further_condition(names) for _ in range(further)]
        except IndexError:  # The probe has no size, option or operand of the sort that was drawn.
            continue
        if names.is_refused_on_gpu and names.random.random() < 0.5:
            trigger.append((triggers.on_gpu_kernel,))
        faults.append(Fault(kind, tuple(trigger), effect, names.result()))
    return faults


def of_gpu_shapes(cases: Sequence[Traits]) -> list[Fault]:
    """Returns a fault for each shape at which GPU kernels have gone wrong. The choice must catch every one."""
    sizes, shapes = cases[0].sizes, []
    for name in sizes.keys() & {"batch", "rows", "indices", "rois"}:
        shapes += [(triggers.size_over, name, limit) for limit in (128, 511, 2**16 - 1)]
    for name in sizes.keys() & {"queries", "keys"}:
        shapes += [(triggers.size_modulo, name, 128, 64), (triggers.size_over, name, 1024)]
    effect, result = (effects.tile_unwritten, 1), cases[0].results[0]
    return [Fault("GPU shape", (shape, (triggers.on_gpu_kernel,)), effect, result) for shape in shapes]
