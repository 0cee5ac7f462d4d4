"""For each cause that a finding can name: what was seen, and what to do about it."""

_REPORT = "Report it with the script from `gradlint repro`"

CAUSES = {
    "scaled": (
        "The result is the right one times a constant.",
        f"It acts as a wrong learning rate for all before the op. {_REPORT}, and avoid the option that triggers it.",
    ),
    "over-accumulated": (
        "Some terms of a sum are added more than once, so the result is too large, by an uneven factor.",
        f"Training may diverge as sizes grow. {_REPORT}, and run the op on another device or through its cure.",
    ),
    "low-precision sum": (
        "Sums or statistics are kept in too few bits, so terms are rounded away.",
        "It grows with the length of the sum. Run the op in float32, with its weights in float32, or through its cure.",
    ),
    "overflow": (
        "There is Inf or NaN although the exact result fits the dtype: a value on the way did not.",
        "A GradScaler will skip steps and lower its scale more than it needs to. Run the op in float32 or bfloat16.",
    ),
    "NaN from finite values": (
        "There is NaN where the exact result is finite, and the range of the dtype does not explain it.",
        f"Look at the trigger for a singular input, such as a wholly masked row, and keep that out. {_REPORT}.",
    ),
    "zeroed or dropped": (
        "Elements that should be non-zero are zero, or terms are missing from a sum.",
        f"Those weights learn slowly or not at all. {_REPORT}, and avoid the size or option that triggers it.",
    ),
    "layout-dependent": (
        "The same values give the right result when every tensor is contiguous.",
        "Call .contiguous() on the tensor that the trigger names; for a grad_output, in a hook on the op's output.",
    ),
    "varies between runs": (
        "The same call is right in one run and wrong in another.",
        "Suspect a race or uninitialised memory. Try torch.use_deterministic_algorithms(True), and another machine.",
    ),
    "stale state": (
        "The call is right by itself, and wrong after a call at another shape or on recycled memory.",
        f"Keeping shapes fixed may hide it. {_REPORT}.",
    ),
    "disagrees with its forward": (
        "The gradient is not the derivative of what the forward computes.",
        f"More precision will not help. {_REPORT}, and avoid the option that triggers it.",
    ),
    "wrong forward": (
        "The output itself is wrong, before any gradient is taken.",
        f"Inference is affected too. {_REPORT}.",
    ),
    "compiled only": (
        "The same call is right in eager mode.",
        f"Wrap the op in torch.compiler.disable. {_REPORT}.",
    ),
    "wrong step": (
        "An optimizer or a GradScaler left parameters or state other than its rule gives.",
        "Try the optimizer's other paths (foreach=True, or foreach=False); the report shows which of them passed.",
    ),
    "ill-conditioned": (
        "The error is past its budget, but one rounding across a nearby kink would explain it.",
        "It is no evidence of a fault. Try another seed: a fault stays, and this goes away.",
    ),
    "garbage values": (
        "The result is over a million times too large, or has NaN only where new memory does.",
        f"Suspect a read of uninitialised or out-of-bounds memory. {_REPORT}, and avoid the trigger.",
    ),
    "lost updates": (
        "Most of an optimizer's update is smaller than the spacing of the weight's dtype, so it is rounded away.",
        "Keep the weights in float32, and use autocast for the half-precision arithmetic.",
    ),
    "non-finite input": (
        "An op was given a NaN that no op made: it came with the data or the weights.",
        "Check the batch of that step, and the checkpoint that was loaded.",
    ),
    "non-finite maths": (
        "An op gave NaN or Inf, and so does its exact result, as with log(0) or the gradient of sqrt(0).",
        "The kernel is not at fault. Keep the op's input inside its domain, with a clamp or an epsilon.",
    ),
    "out of range": (
        "An op gave Inf because its exact result is too large for the dtype.",
        "The kernel is not at fault. Run that part in bfloat16 or float32, or scale its input down.",
    ),
    "non-finite value": (
        "A NaN or an Inf appeared, and it could not be told whether the kernel or the model's maths made it.",
        "Pass the op and its inputs to gradlint.check, with a reference if it has no float64 form.",
    ),
    "loss scale collapsed": (
        "A GradScaler met overflow after overflow, so it kept halving its scale and skipped every step.",
        "The finding names the op where the overflows began. Run that op in bfloat16 or float32.",
    ),
    "broken probe": (
        "A probe from another package could not be loaded, or its cases could not be made.",
        "`gradlint list` gives the reason. Mend or uninstall that package, or leave the probe out with --ignore.",
    ),
    "raised": (
        "torch raised an error that does not say that the case is unsupported.",
        "The script from `gradlint repro` gives the whole traceback.",
    ),
    "crashed": (
        "The worker process died while it ran the case.",
        f"If it ran out of memory, use smaller params. Otherwise: {_REPORT.lower()}.",
    ),
    "hung": (
        "The case gave no result within its time limit.",
        "Give it longer with --timeout. If it still hangs, the script from `gradlint repro` shows where.",
    ),
}
