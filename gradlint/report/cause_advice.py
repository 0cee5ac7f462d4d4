"""Says, for each cause that a finding can name, what was seen and what to do about it."""

from gradlint.results import Cause

_REPORT = "Report it with the script from `gradlint repro`"

CAUSES: dict[Cause, tuple[str, str]] = {
    Cause.SCALED: (
        "The result is the right one times a constant.",
        f"It acts as a wrong learning rate for all before the op. {_REPORT}, and avoid the option that triggers it.",
    ),
    Cause.OVER_ACCUMULATED: (
        "Some terms of a sum are added more than once, so the result is too large, by an uneven factor.",
        f"Training may diverge as sizes grow. {_REPORT}, and run the op on another device or through its cure.",
    ),
    Cause.LOW_PRECISION_SUM: (
        "Sums or statistics are kept in too few bits, so terms are rounded away.",
        "It grows with the length of the sum. Run the op in float32, with its weights in float32, or through its cure.",
    ),
    Cause.OVERFLOW: (
        "There is Inf or NaN although the exact result fits the dtype: a value on the way did not.",
        "A GradScaler will skip steps and lower its scale more than it needs to. Run the op in float32 or bfloat16.",
    ),
    Cause.NAN_FROM_FINITE_VALUES: (
        "There is NaN where the exact result is finite, and the range of the dtype does not explain it.",
        f"Look at the trigger for a singular input, such as a wholly masked row, and keep that out. {_REPORT}.",
    ),
    Cause.ZEROED_OR_DROPPED: (
        "Elements that should be non-zero are zero, or terms are missing from a sum.",
        f"Those weights learn slowly or not at all. {_REPORT}, and avoid the size or option that triggers it.",
    ),
    Cause.LAYOUT_DEPENDENT: (
        "The same values give the right result when every tensor is contiguous.",
        "Call .contiguous() on the tensor that the trigger names; for a grad_output, in a hook on the op's output.",
    ),
    Cause.VARIES_BETWEEN_RUNS: (
        "The same call is right in one run and wrong in another.",
        "Suspect a race or uninitialised memory. Try torch.use_deterministic_algorithms(True), and another machine.",
    ),
    Cause.STALE_STATE: (
        "The call is right by itself, and wrong after a call at another shape or on recycled memory.",
        f"Keeping shapes fixed may hide it. {_REPORT}.",
    ),
    Cause.DISAGREES_WITH_ITS_FORWARD: (
        "The gradient is not the derivative of what the forward computes.",
        f"More precision will not help. {_REPORT}, and avoid the option that triggers it.",
    ),
    Cause.CUT_GRAPH: (
        "A detach, .data, .item() or no_grad block hides part of the forward from autograd, so the gradient lacks it.",
        "Remove it from the line that the finding names. If it is meant, pass derivative=False to gradlint.check, "
        "or set derivative=False on the probe's Workload.",
    ),
    Cause.STRAIGHT_THROUGH: (
        "The forward is a step function, such as round or sign, and the backward is a surrogate for its derivative.",
        "If it is meant, declare it with derivative=False, or in `gradlint run` with --ignore NAME.",
    ),
    Cause.WRONG_FORWARD: (
        "The output itself is wrong, before any gradient is taken.",
        f"Inference is affected too. {_REPORT}.",
    ),
    Cause.COMPILED_ONLY: (
        "The same call is right in eager mode.",
        f"Wrap the op in torch.compiler.disable. {_REPORT}.",
    ),
    Cause.WRONG_STEP: (
        "An optimizer, a GradScaler or gradient clipping left tensors other than its rule gives.",
        "Try its other paths (foreach=True, or foreach=False); the report shows which of them passed.",
    ),
    Cause.ILL_CONDITIONED: (
        "The error is past its budget, but one rounding across a nearby kink would explain it.",
        "It is no evidence of a fault, and only older saved reports have it. Run the case again for a verdict.",
    ),
    Cause.GARBAGE_VALUES: (
        "The result is over a million times too large, or has NaN only where new memory does.",
        f"Suspect a read of uninitialised or out-of-bounds memory. {_REPORT}, and avoid the trigger.",
    ),
    Cause.OVERWRITE: (
        "The call changed an input or a saved tensor without autograd being told, changed its grad_output, or wrote "
        "outside a tensor. Its own results may be right, but any other op that uses that memory gets wrong values.",
        "Write to a new tensor, and mask each store. Declare a change to an input with ctx.mark_dirty, and one to a "
        "saved tensor with torch.autograd.graph.increment_version. A grad_output may never be changed.",
    ),
    Cause.LOST_UPDATES: (
        "Most of an optimizer's update, or of its weight decay, is smaller than the spacing of the weight's dtype, "
        "so it is rounded away.",
        "Keep the weights in float32, and use autocast for the half-precision arithmetic.",
    ),
    Cause.NON_FINITE_INPUT: (
        "An op was given a NaN that no op made: it came with the data or the weights.",
        "The finding names the input and the sample, or the weight. Mend the data, or the checkpoint that was loaded.",
    ),
    Cause.NON_FINITE_MATHS: (
        "An op gave NaN or Inf, and so does its exact result, as with log(0) or the gradient of sqrt(0).",
        "The kernel is not at fault. Keep the op's input inside its domain, with a clamp or an epsilon.",
    ),
    Cause.OUT_OF_RANGE: (
        "An op gave Inf because its exact result is too large for the dtype.",
        "The kernel is not at fault. If the dtype is float16, run that part in bfloat16 or float32. Any other has "
        "all the range that a sound model needs, so keep the op's input smaller.",
    ),
    Cause.NON_FINITE_VALUE: (
        "A NaN or an Inf appeared, and it could not be told whether the kernel or the model's maths made it.",
        "The finding says how far it was traced. If the run repeats, --at STEP follows every op of that step. If it "
        "names the op, pass that and its inputs to gradlint.check, with a reference if it has no float64 form.",
    ),
    Cause.NON_FINITE_SHARED: (
        "A rank's loss was finite and its gradients were not. Ranks share their gradients, so any may have made it.",
        "Look for another rank's finding on that step. If there is none and the run repeats, pass --at STEP.",
    ),
    Cause.DIVERGENCE: (
        "The loss or the gradients grew by orders of magnitude until they overflowed. The op that overflowed is only "
        "where that ended, and a wider dtype would only put it off.",
        "Look at the step on which the growth began. Lower the learning rate or mend its schedule, normalise the "
        "data, and clip the gradients.",
    ),
    Cause.LOSS_SCALE_COLLAPSED: (
        "A GradScaler met overflow after overflow, so it kept halving its scale and skipped every step.",
        "The finding names the op where the overflows began, and says what to do about it.",
    ),
    Cause.BROKEN_PROBE: (
        "A probe from another package could not be loaded, or its cases could not be made.",
        "`gradlint list` gives the reason. Mend or uninstall that package, or leave the probe out with --ignore.",
    ),
    Cause.RAISED: (
        "torch raised an error that does not say that the case is unsupported.",
        "The script from `gradlint repro` gives the whole traceback.",
    ),
    Cause.CRASHED: (
        "The worker process died while it ran the case.",
        f"If it ran out of memory, use smaller params. Otherwise: {_REPORT.lower()}.",
    ),
    Cause.HUNG: (
        "The case gave no result within its time limit.",
        "Give it longer with --timeout. If it still hangs, the script from `gradlint repro` shows where.",
    ),
}
