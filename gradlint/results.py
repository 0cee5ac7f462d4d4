"""The frozen records that all parts of gradlint exchange, and that a saved report consists of."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, FailFast, Field, JsonValue, ValidatorFunctionWrapHandler, WrapValidator

Status = Literal["pass", "warn", "fail", "error", "skip"]
Test = Literal["norm", "peak", "row", "slope", "zero"]
Route = Literal["float64", "differences", "reference", "own forward", "eager"]

# Worst first.
STATUSES: tuple[Status, ...] = ("fail", "error", "warn", "skip", "pass")
FINDINGS: tuple[Status, ...] = ("fail", "error", "warn")
FAILURES: tuple[Status, ...] = ("fail", "error")
# The largest excess that passes.
PASSING_EXCESS = 8.0
# Past this relative error, a tensor is taken to hold whatever was in memory.
GARBAGE_ERROR = 1e6


def _one_entry_at_a_time(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Does for a dict what FailFast does for a tuple. Only the newest pydantic accepts FailFast on a dict."""
    if not isinstance(value, dict):
        return validate(value)
    return {name: validate({name: item})[name] for name, item in value.items()}


# A saved report is untrusted, so validation stops at the first bad item. Listing millions of them exhausts memory.
# A dict of JsonValue needs no such care, since no JSON is invalid in it.
_Item = TypeVar("_Item")
Items = Annotated[tuple[_Item, ...], FailFast()]
ByName = Annotated[dict[str, _Item], WrapValidator(_one_entry_at_a_time)]
# A set of ranks is held as the bits of an int, so a rank needs a bound.
Rank = Annotated[int, Field(ge=0, lt=1 << 20)]


class Cause(str, Enum):
    """The likely cause of a finding. `gradlint explain` describes each."""

    SCALED = "scaled"
    OVER_ACCUMULATED = "over-accumulated"
    LOW_PRECISION_SUM = "low-precision sum"
    OVERFLOW = "overflow"
    NAN_FROM_FINITE_VALUES = "NaN from finite values"
    ZEROED_OR_DROPPED = "zeroed or dropped"
    LAYOUT_DEPENDENT = "layout-dependent"
    VARIES_BETWEEN_RUNS = "varies between runs"
    STALE_STATE = "stale state"
    DISAGREES_WITH_ITS_FORWARD = "disagrees with its forward"
    CUT_GRAPH = "cut graph"
    STRAIGHT_THROUGH = "straight-through"
    WRONG_FORWARD = "wrong forward"
    COMPILED_ONLY = "compiled only"
    WRONG_STEP = "wrong step"
    ILL_CONDITIONED = "ill-conditioned"
    GARBAGE_VALUES = "garbage values"
    OVERWRITE = "overwrite"
    LOST_UPDATES = "lost updates"
    NON_FINITE_INPUT = "non-finite input"
    NON_FINITE_MATHS = "non-finite maths"
    OUT_OF_RANGE = "out of range"
    NON_FINITE_VALUE = "non-finite value"
    NON_FINITE_SHARED = "non-finite shared gradient"
    DIVERGENCE = "divergence"
    LOSS_SCALE_COLLAPSED = "loss scale collapsed"
    BROKEN_PROBE = "broken probe"
    RAISED = "raised"
    CRASHED = "crashed"
    HUNG = "hung"

    def __str__(self) -> str:
        return self.value


class RuleName(str, Enum):
    """A rule about a training step as a whole. It is the `op` of its results, whose `probe` is STEP_RULES."""

    UNTRAINED_WEIGHTS = "untrained-weights"
    CONSTANT_LOSS_TERM = "constant-loss-term"
    GRADIENT_ACCUMULATION = "gradient-accumulation"
    UNSCALING = "unscaling"
    TOKEN_WEIGHTS = "token-weights"
    REPLICA_DRIFT = "replica-drift"
    GATHER_BACKWARD = "gather-backward"
    SAVED_STATE = "saved-state"
    INFORMATION_LEAK = "information-leak"

    def __str__(self) -> str:
        return self.value


STEP_RULES = "step"
# The `target` of a case that is a sample from PyTorch's OpInfo database. Its `probe` is the op.
OPINFO = "opinfo"


class Kind(Enum):
    """What a result is about."""

    # A case of a probe, which can be run again.
    CASE = "case"
    # A function that was passed to gradlint.check.
    CHECK = "check"
    # An op, an optimizer step or a step rule in the user's own training, from `run` or `watch`.
    AUDIT = "audit"
    # A worker process that could not start, or whose crash no case repeats.
    WORKER = "worker"
    # A whole probe that has no cases, because it is broken or has none of the dtypes.
    PROBE = "probe"


def worst(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=STATUSES.index)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Flags(Record):
    """The torch settings that a user trains with. None leaves torch's default."""

    model_config = ConfigDict(extra="forbid")

    tf32: bool | None = None
    deterministic: bool | None = None
    cudnn_benchmark: bool | None = None


class Case(Record):
    """One thing to run: a probe at given params, under given axes."""

    id: str = Field(description="probe/target/dtype/conditions. Seed, device and rank are not part of it.")
    probe: str
    target: str = Field("", description="The implementation that ran.")
    dtype: str
    params: dict[str, JsonValue] = {}
    axes: ByName[str] = {}
    conditions: Items[str] = Field((), description="How the case differs from the probe's defaults.")
    seed: int = 0
    ranks: int = 1
    fault: str | None = Field(None, description="The simulated fault that ran in place of the target.")


class Comparison(Record):
    """One tensor against its reference. A figure that is not finite, or not defined, is None."""

    name: str
    status: Status = "pass"
    ratio: float | None = Field(description="Norm of the tensor over the norm of the reference.")
    error: float | None = Field(description="Norm of the difference over the norm of the reference.")
    excess: float | None = Field(description="Error over what a correctly rounded kernel is allowed.")
    nan: int = Field(0, description="NaNs where the reference is finite and fits the dtype.")
    inf: int = Field(0, description="Infs where the reference is finite and fits the dtype.")
    fixed_ratio: float | None = Field(None, description="The ratio of the fixed kernel, at the same dtype.")
    test: Test | None = Field(None, description="The test that set the status.")
    limit: float | None = Field(None, description="The largest error that passes that test, in absolute terms.")
    resolution: float | None = Field(
        None, description="For a pass, the relative error that the tensor was held to. No larger fault is in it."
    )
    examined: float | None = Field(None, description="For a pass, the share of its elements that were compared.")

    @property
    def severity(self) -> tuple[int, int, float]:
        """A sort key that puts the worst tensor first."""
        return STATUSES.index(self.status), -(self.nan + self.inf), -(self.excess or 0)


class Onset(Record):
    """Where a finding starts."""

    case: Case = Field(description="The smallest case that was seen to show it.")
    trigger: str = Field(description="What it needs, as a phrase. Empty where nothing was learned.")
    complete: bool = Field(description="The search ended before its time limit.")


class KnownIssue(Record):
    """An upstream report that a finding resembles."""

    title: str
    link: str
    backends: Items[str] = Field((), description="Where it was reported. Empty means any.")
    versions: str
    workaround: str


class MaskStats(Record):
    """How much of a tensor holds one value far below the rest, as an attention mask or an ignored label does."""

    value: float | None = Field(description="That value. None is -inf.")
    whole_rows: int = Field(description="The number of rows, along the last axis, that hold nothing else.")
    share: float = Field(description="The share of the elements of the other rows that hold it.")


class TensorStats(Record):
    """A tensor of a user's own step, without its values. The figures are of its finite, unmasked elements."""

    shape: Items[int]
    stride: Items[int]
    dtype: str
    requires_grad: bool = False
    mean: float = 0.0
    std: float = 0.0
    column_std: float = Field(0.0, description="The spread of the means of the columns along its last axis.")
    low: float = 0.0
    high: float = 0.0
    commonest: float = Field(0.0, description="For indices, the share of them that have the commonest value.")
    ascending: bool = Field(False, description="For indices, whether they are sorted, as offsets are.")
    mask: MaskStats | None = None


class CallRecord(Record):
    """One call of a torch function in a user's own step, as far as a reproducer needs it."""

    function: str = Field(description="Its dotted path, such as torch.ops.aten.embedding.default.")
    args: Items[JsonValue] = ()
    keywords: dict[str, JsonValue] = {}
    tensors: ByName[TensorStats] = Field({}, description="Its tensors. grad_NAME is the grad_output of NAME.")
    autocast: str | None = Field(None, description="The dtype of the autocast region that it was made in.")
    saved: str | None = Field(None, description="The file that holds their values, where the user asked for one.")


# JSON has no number that is not finite.
Figure = float | Literal["NaN", "Inf"] | None


class HistoryStep(Record):
    """One training step of a user's own run. A figure that was not measured is None."""

    step: int = Field(description="A step that a GradScaler skipped may have the same number as the next.")
    loss: Figure = Field(None, description="The sum over the step's backward passes, without the loss scale.")
    gradient_norm: Figure = Field(None, description="After the last backward pass, without the loss scale.")
    learning_rate: Figure = Field(None, description="The highest of any group.")
    loss_scale: Figure = None
    skipped: bool = Field(False, description="A GradScaler skipped the optimizer's step.")


class HistoryRecord(Record):
    """The steps that led up to a NaN or an Inf, which is in the last of them."""

    steps: Items[HistoryStep]
    gradient_share: float | None = Field(None, description="The share of the trained elements in `gradient_norm`.")
    onset: int | None = Field(None, description="The step on which a divergence began.")


class Result(Case):
    """The verdict on a case."""

    status: Status
    cause: str | None = None
    message: str = Field("", description="What was found, or why nothing was judged, as one sentence.")
    note: str = Field("", description="A limit on what this case examined.")
    route: Route | None = Field(None, description="What the verdict was reached against.")
    reference_device: str | None = Field(None, description="Where the float64 reference ran.")
    control: Status | None = Field(None, description="The status of the fixed kernel on the same case and device.")
    cure: str | None = Field(None, description="The name for gradlint.patch() that cures this finding.")
    change: str | None = Field(None, description="The same cure, as a line that users could put in their own code.")
    stock: str | None = Field(None, description="The known kind of finding of stock torch that this is, if any.")
    on_cpu: bool | None = Field(None, description="Whether the host's CPU has this finding of an accelerator too.")
    onset: Onset | None = None
    known_issue: KnownIssue | None = None
    call: CallRecord | None = None
    history: HistoryRecord | None = None
    seconds: float = 0.0
    threads: int | None = Field(None, description="Set where the case ran again on a baseline's thread count.")
    gradients: Items[Comparison] = Field((), description="Gradients, or what an optimizer step changed.")
    outputs: Items[Comparison] = Field((), description="Forward results.")
    op: str | None = None
    module: str | None = None
    source: str | None = None
    weights: Items[str] = Field((), description="For a step rule's finding, the first of the weights that it affects.")
    unjudged: bool = Field(
        False, description="A skip of a call that carried a gradient, which leaves an audit incomplete."
    )
    rank: Rank | None = None
    host: str | None = None
    peers: Items[tuple[Rank, Rank]] = Field(
        (), description="In a large fleet, the other ranks with this status and cause, as inclusive ranges."
    )

    @property
    def is_finding(self) -> bool:
        return self.status in FINDINGS

    @property
    def is_of_step_rule(self) -> bool:
        return self.probe == STEP_RULES and self.op is not None

    @property
    def kind(self) -> Kind:
        """The saved format has no field for this, so it is derived from the others."""
        if self.op:
            return Kind.AUDIT
        if self.probe in (Kind.CHECK.value, Kind.WORKER.value):
            return Kind(self.probe)
        return Kind.CASE if self.dtype else Kind.PROBE

    @property
    def case(self) -> Case:
        """The case of this result, without its verdict."""
        return Case(**{name: getattr(self, name) for name in Case.model_fields})

    @property
    def tensors(self) -> tuple[Comparison, ...]:
        return self.gradients + self.outputs

    @property
    def worst_comparison(self) -> Comparison | None:
        """The tensor to show for this result: the worst, and a gradient before an output of the same status."""
        candidates = [min(part, key=lambda t: t.severity) for part in (self.gradients, self.outputs) if part]
        return min(candidates, key=lambda tensor: STATUSES.index(tensor.status), default=None)


class Environment(Record):
    """Where a report was measured."""

    torch: str
    device: str
    backend: str | None = Field(None, description="The kind of device, such as rocm for a cuda device of AMD's.")
    device_name: str | None = None
    torchvision: str | None = None
    gradlint: str | None = None
    python: str | None = None
    platform: str | None = None
    threads: int | None = None
    libraries: ByName[str] = Field({}, description="Versions of the runtime, driver and kernel libraries.")
    flags: dict[str, JsonValue] = Field({}, description="The settings in force that change which kernels run.")
    fixed_kernels: str | None = Field(None, description="Where the fixed kernels ran.")


class Member(Record):
    """One rank of a fleet. What it never said is None."""

    rank: Rank
    host: str | None = None
    environment: Environment | None = None
    finished: bool = False
    process: str | None = Field(None, description="Its id and command, where `gradlint run` followed it as a child.")


class Coverage(Record):
    """How much of a user's own run was checked. Each call that was not is a `skip` result, with the reason."""

    steps: int
    checked_steps: int
    calls: int = Field(description="Distinct calls and optimizer updates that were seen.")
    checked: int
    backward_calls: int = Field(description="Those of the calls that a backward pass went through.")
    backward_checked: int
    backward_passes: int | None = Field(None, description="The backward passes that ran, checked or not.")
    weights: int = Field(0, description="Elements of the parameters that a checked backward pass reached.")
    judged_weights: int = Field(0, description="Those of them whose whole gradient path was judged.")
    unjudged: int = Field(0, description="Calls that carried a gradient, and were neither judged nor ignored.")
    not_judged: Items[str] = Field((), description="The first of those calls and of the ignored ones, by name.")

    @property
    def gap(self) -> str | None:
        """Says what keeps the audit from being complete, if anything does."""
        if self.backward_passes == 0:
            return "no backward pass ran"
        return "a call that carries a gradient was not judged" if self.unjudged else None


class ReportRecord(Record):
    """The results of one run, as the formats read them. To make a report, use gradlint.report.display.Report."""

    schema_version: Literal[1] = 1
    environment: Environment
    results: Items[Result]
    command: str | None = None
    created: str | None = Field(None, description="When the run started, in ISO 8601.")
    seconds: float | None = None
    partial: bool = Field(False, description="The run was cut short, so some cases have no result.")
    fleet: Items[Member] = Field((), description="The ranks, where the run had several.")
    coverage: Coverage | None = None
    trace: str | None = Field(
        None, description="An audit's sketches of the run's values, as compressed JSON in base64."
    )

    @property
    def findings(self) -> list[Result]:
        return [result for result in self.results if result.is_finding]

    @property
    def judged(self) -> bool:
        return any(result.status != "skip" for result in self.results)

    @property
    def obstructed(self) -> bool:
        """True if cases were skipped because something broke, such as a process group. Only such a skip has a cause."""
        return any(result.status == "skip" and result.cause for result in self.results)

    @property
    def ok(self) -> bool:
        """True if the run finished, judged all that it had to, and has no `fail` or `error`."""
        is_complete = not (self.partial or self.obstructed or (self.coverage and self.coverage.gap))
        return self.judged and is_complete and all(r.status not in FAILURES for r in self.results)
