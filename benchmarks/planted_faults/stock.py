"""Names the kinds of finding that docs/stock-findings.md lists, and picks the cases that keep them in sight.

The kinds that ship for labelling findings are coarser: one of them may span several rows of that page. Both are kept.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from benchmarks.planted_faults.survey import Survey
from gradlint.report.stock.kinds import kinds as shipped_kinds
from gradlint.results import Cause, Result, Status

# Beyond one case for each kind, a probe's own sort of finding is kept if a case shows it in this many seconds.
AFFORDABLE_SECONDS = 0.06
CONDITION_SECONDS = 0.003


@dataclass(frozen=True)
class Kind:
    name: str
    probes: str
    causes: tuple[Cause, ...]
    # The params, dtype, status or worst tensor that its results have.
    where: Mapping[str, object] = field(default_factory=dict)

    def includes(self, result: Result) -> bool:
        worst = result.worst_comparison
        facts = result.params | {"dtype": result.dtype, "status": result.status, "tensor": worst and worst.name}
        is_alike = all(facts.get(name) == value for name, value in self.where.items())
        return result.probe in self.probes.split() and result.cause in self.causes and is_alike


_FORMULA, _STRIDES = (Cause.DISAGREES_WITH_ITS_FORWARD,), (Cause.LAYOUT_DEPENDENT,)
_SUM, _ZEROS = (Cause.LOW_PRECISION_SUM,), (Cause.ZEROED_OR_DROPPED,)
_CONVOLUTIONS = "conv1d conv2d conv3d grouped_conv depthwise_conv conv_transpose"
# A result is of the first kind that includes it.
KINDS = (
    Kind("antialias", "interpolate", _FORMULA, {"antialias": True}),
    Kind("nearest", "interpolate", _FORMULA, {"scale": 2.01}),
    Kind("short-index", "scatter_reduce", _FORMULA, {"short_index": True}),
    Kind("least-finite-row", "masked_attention", _FORMULA, {"fill": "min"}),
    Kind("instance-norm-strides", "instance_norm", _STRIDES),
    Kind("batch-norm-strides", "batch_norm_1d", _STRIDES),
    Kind("conv3d-shallow", "conv3d", (Cause.GARBAGE_VALUES,), {"depth": 2}),
    Kind("taps-on-padding", _CONVOLUTIONS, (Cause.GARBAGE_VALUES,)),
    *(Kind(f"fused-{name}-strides", name, _STRIDES) for name in ("sgd", "adam", "adamw")),
    Kind("skipped-first-step", "grad_scaler", (Cause.WRONG_STEP,)),
    Kind("muon-momentum", "muon", (Cause.WRONG_STEP,), {"nesterov": False}),
    Kind("raises", "nll_loss", (Cause.RAISED,)),
    Kind("embedding-sum", "embedding", _SUM),
    Kind("embedding-overflow", "embedding", (Cause.OVERFLOW,)),
    Kind("bag-sum", "embedding_bag", _SUM),
    Kind("layer-norm-mean", "layer_norm", _SUM, {"mean": 300.0}),
    Kind("layer-norm-rows", "layer_norm", _SUM, {"tensor": "bias"}),
    Kind("batch-norm-mean", "batch_norm batch_norm_1d", _SUM),
    Kind("group-norm-variance", "group_norm", tuple(Cause), {"dtype": "float32", "status": "warn"}),
    *(Kind(f"{name}-norm-mean", f"{name}_norm", _SUM) for name in ("group", "instance")),
    Kind("conv-batch", _CONVOLUTIONS, _SUM, {"dtype": "float16"}),
    Kind("label-count", "nll_loss cross_entropy", _ZEROS),
    Kind("repeated-index", "index", _SUM),
    Kind("index-add", "index_add", _SUM),
    Kind("adaptive-average", "adaptive_avg_pool", _SUM, {"tensor": "output"}),
    Kind("adaptive-upward", "adaptive_avg_pool adaptive_max_pool", _SUM),
    Kind("grid-coordinates", "grid_sample", _SUM),
    *(Kind(name, name, _SUM) for name in ("roi_align", "roi_pool", "ps_roi_pool", "ps_roi_align")),
    Kind("deform-channels", "deform_conv2d", _SUM, {"tensor": "offset"}),
    Kind("attention-queries", "attention masked_attention", _SUM, {"queries": 65_601}),
    Kind("class-weight", "nll_loss cross_entropy", _SUM, {"weighted": True}),
    Kind("log-softmax-sum", "log_softmax", _SUM),
    Kind("glu-gate", "glu", _SUM),
    Kind("replicated-border", "pad", _SUM),
    Kind("fused-sgd-bfloat16", "sgd", (Cause.WRONG_STEP,)),
    Kind("bag-frequencies", "embedding_bag", _FORMULA + _ZEROS, {"scale_grad_by_freq": True}),
    Kind("group-norm-crash", "group_norm", (Cause.CRASHED,)),
    Kind("bag-assert", "embedding_bag", (Cause.RAISED,)),
    Kind("infinite-row", "masked_attention", (Cause.NAN_FROM_FINITE_VALUES,)),
    Kind("adaptive-maximum", "adaptive_max_pool", _ZEROS),
    Kind("index-strides", "scatter_reduce", (*_STRIDES, Cause.WRONG_FORWARD)),
    Kind("batch-norm-overflow", "batch_norm batch_norm_1d instance_norm", (Cause.OVERFLOW, *_ZEROS)),
    Kind("rms-norm-overflow", "rms_norm", (Cause.OVERFLOW,)),
)


def kind_of(result: Result) -> str | None:
    return next((kind.name for kind in KINDS if result.is_finding and kind.includes(result)), None)


def shown(results: Iterable[Result]) -> set[tuple[str, Status]]:
    """Returns each listed kind that these results show, with each status that it has there."""
    return {(kind, result.status) for result in results if (kind := kind_of(result))}


def _covering(shows: Mapping[str, set[object]], costs: Mapping[str, float], kept: Collection[str]) -> set[str]:
    """Returns cases that, with those `kept`, show all that any case shows, at a low cost."""
    missing = set().union(*shows.values()).difference(*(shows.get(case_id, ()) for case_id in kept))
    added = set()
    while missing:
        best = max(sorted(shows), key=lambda case_id: len(shows[case_id] & missing) / costs[case_id])
        added.add(best)
        missing -= shows[best]
    return added


def witnesses(surveys: Mapping[str, Survey], costs: Mapping[str, float], kept: Collection[str]) -> set[str]:
    """Returns the cases to add to those `kept`, of the ones that have a cost, so that no survey loses a kind."""
    kinds: dict[str, set[object]] = defaultdict(set)
    sorts: dict[str, set[object]] = defaultdict(set)
    # A finding with few conditions says more about its trigger, so it is worth some time.
    weighted: dict[str, float] = {}
    for name, survey in surveys.items():
        for result in (survey[case_id] for case_id in survey.keys() & costs.keys() if survey[case_id].is_finding):
            weighted[result.id] = costs[result.id] + CONDITION_SECONDS * len(result.conditions)
            if kind := kind_of(result):
                kinds[result.id].add((name, kind, result.status))
            if shipped := next((each.name for each in shipped_kinds().values() if each.matches(result)), None):
                kinds[result.id].add((name, "shipped", shipped, result.status))
            if costs[result.id] <= AFFORDABLE_SECONDS:
                sort = result.probe, result.target, result.dtype, result.status, result.cause
                sorts[result.id].add((name, kind, *sort))
            if result.cause in _STRIDES and result.dtype == "float32" and len(result.conditions) == 1:
                sorts[result.id].add((name, result.id))  # Each layout that a kernel misreads is a sort of its own.
    of_kinds = _covering(kinds, weighted, kept)
    return of_kinds | _covering(sorts, weighted, {*kept, *of_kinds})
