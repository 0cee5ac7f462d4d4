"""Sorts the findings of a scan on the stand-in: the CPU's own, a real loss of the imitated device, or a false alarm."""

from gradlint.results import Cause

CPUS_OWN = "the CPU's own"
FALSE_ALARM = "FALSE ALARM"
ERROR = "ERROR"
ATOMIC_PROBES = ("gather", "index_select", "index_add", "scatter_reduce")


def real_loss(profile, result):
    """Names the loss that this finding shows, if on_device/test_real_losses.py confirms such a one."""
    if profile == "apple":
        return "checkpoint draws another dropout mask" if result.probe == "checkpoint" else None
    if result.probe in ATOMIC_PROBES and result.dtype != "float32" and result.cause == Cause.LOW_PRECISION_SUM:
        return "atomic adds in half precision"
    if result.probe == "masked_attention" and result.target != "math" and result.params["fill"] == "min":
        return "a row that is wholly finfo.min" if result.params["mask"] == "empty-rows" else None
    return None


def is_alike(result, on_cpu):
    """Returns whether the CPU has the same finding: the same status, and no tensor at fault that passes there."""
    at_fault = [{tensor.name for tensor in each.tensors if tensor.status != "pass"} for each in (result, on_cpu)]
    return result.status == on_cpu.status and at_fault[0] <= at_fault[1]


def kind_of(profile, result, on_cpu):
    """Returns the kind of a finding, given the result of the same case on the CPU."""
    if is_alike(result, on_cpu) and (result.status != "error" or result.message == on_cpu.message):
        return CPUS_OWN
    return ERROR if result.status == "error" else real_loss(profile, result) or FALSE_ALARM
