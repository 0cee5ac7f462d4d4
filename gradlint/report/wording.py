"""Formats the numbers and short phrases that every format shares, as plain text."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Sequence

from gradlint.report import summary
from gradlint.results import STATUSES, Comparison, Coverage, Environment, Kind, ReportRecord, Result

FIGURES = ("ratio", "fixed", "error", "NaN", "Inf")


def printable(text: str) -> str:
    """Puts text on one line and escapes control characters, so that it cannot drive a terminal or break a file."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _exponent(value: float) -> str:
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def ratio(value: float | None) -> str:
    if value is None:
        return "-"
    if value == 0 or 0.001 <= value < 10:
        return f"{value:.3f}"
    return f"{value:.1f}" if 10 <= value < 1000 else _exponent(value)


def error(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.3g}" if value == 0 or 0.1 <= value < 999 else _exponent(value)


def percent(value: float | None) -> str:
    """Returns a relative error in at most six characters, as a percentage or as a multiple."""
    if value is None:
        return "-"
    if value >= 9.995:
        return f"{value:.0f}x" if value < 999 else f"{value:.0e}x".replace("e+0", "e").replace("e+", "e")
    return f"{100 * value:.0f}%" if value >= 0.0995 else f"{100 * value:.2g}%" if value >= 1e-4 else "<0.01%"


def rounded_count(number: int) -> str:
    return str(number) if number < 1000 else f"{number // 1000}k" if number < 10**6 else f"{number // 10**6}M"


def share(value: float | None) -> str:
    """Returns a share as a percentage. Only the whole is shown as 100%."""
    if value is None:
        return "-"
    return "100%" if value == 1 else f"{min(100 * value, 99):.2g}%"


def deviation(tensor: Comparison) -> str:
    """Returns how far a tensor is from its reference, such as "error 0.4" or "2 NaN, 0 Inf"."""
    return f"{tensor.nan} NaN, {tensor.inf} Inf" if tensor.nan or tensor.inf else f"error {error(tensor.error)}"


def figures(tensor: Comparison | None) -> list[str]:
    """Returns the tensor's name, then a cell for each of FIGURES."""
    if tensor is None:
        return ["-"] * (1 + len(FIGURES))
    ratios = [ratio(tensor.ratio), ratio(tensor.fixed_ratio)]
    return [tensor.name, *ratios, error(tensor.error), str(tensor.nan), str(tensor.inf)]


def repetition(result: Result, with_seed: bool) -> list[str]:
    """Returns the seed, thread count and rank, which tell apart results that have the same id."""
    parts = [f"seed={result.seed}"] if with_seed else []
    if result.threads is not None:
        parts.append(f"threads={result.threads}")
    if result.rank is not None:
        parts.append("+".join([f"rank={result.rank}", *(f"{first}-{last}" for first, last in result.peers)]))
    return parts


def passed(results: Sequence[Result], most: int = 100) -> str:
    """Names the probes or ops that were judged and have no finding, and then the step rules."""
    rules = summary.clean(result for result in results if result.is_of_step_rule)
    names = summary.clean(result for result in results if not result.is_of_step_rule)
    noun = "op" if results and results[0].kind is Kind.AUDIT else "probe"
    parts = [f"{count(len(names), noun)}: {listed(names, most)}"] if names else []
    parts += [f"{count(len(rules), 'step rule')}: {', '.join(rules)}"] if rules else []
    return "; ".join(parts)


def environment(report: ReportRecord) -> list[str]:
    """Returns the lines of a report's heading: torch and the device, other versions, and any coverage."""
    return environment_of(report.environment) + (coverage(report.coverage) if report.coverage else [])


def _weights(of: Coverage) -> str:
    # It is rounded down, so that 100% means all.
    share = f"{1000 * of.judged_weights // of.weights / 10:g}%"
    return f"Judged the whole gradient path of {share} of {count(of.weights, 'trainable weight')}"


def coverage(of: Coverage) -> list[str]:
    calls = f"{of.checked:,} of {count(of.calls, 'distinct call')}"
    backward = f"{of.backward_checked:,} of the {of.backward_calls:,} with a backward pass"
    steps = f", on {of.checked_steps:,} of {count(max(of.steps, of.checked_steps), 'step')}" if of.checked_steps else ""
    lines = [_weights(of)] if of.weights else ["No backward pass ran"] if of.backward_passes == 0 else []
    lines += [f"Not judged: {listed(of.not_judged, 6)}"] if of.not_judged else []
    return [*lines, f"Checked {calls}, and {backward}{steps}"]


def environment_of(env: Environment) -> list[str]:
    device = env.device + (f" ({env.device_name})" if env.device_name else "")
    versions = {"torchvision": env.torchvision, "Python": env.python, "gradlint": env.gradlint}
    details = [f"{name} {version}" for name, version in versions.items() if version]
    details += [count(env.threads, "thread")] if env.threads else []
    details += [f"{name} on" for name, value in env.flags.items() if value is True]
    return [f"torch {env.torch} on {device}", *([", ".join(details)] if details else [])]


def caveats(report: ReportRecord) -> list[str]:
    """Returns a warning for a run that is simulated or partial."""
    found = [f"SIMULATED: the fault {name!r} ran in place of torch's own kernel." for name in summary.faults(report)]
    if report.partial:
        found.append("PARTIAL: the run was cut short, so some cases have no result.")
    return found


def totals(report: ReportRecord) -> str:
    counts = Counter[str]()
    for result in report.results:
        counts[result.status] += 1 + sum(last - first + 1 for first, last in result.peers)
    return ", ".join(f"{counts[status]:,} {status}" for status in STATUSES if counts[status]) or "No results"


def verdict(report: ReportRecord) -> str:
    return f"{totals(report)}.{'' if report.judged else ' Nothing was judged.'}"


def stopped(text: str) -> str:
    return text if not text or text.endswith((".", "?", "!")) else f"{text}."


def stated(text: str) -> str:
    return stopped(text[:1].upper() + text[1:])


def shell(*args: str) -> str:
    return printable(shlex.join(["gradlint", *args]))


def folded(reason: str, results: Sequence[Result], most: int = 4) -> str:
    """Returns one skip reason or note, after the probes that it is about."""
    names = [summary.label(*group) for group in summary.grouped(results, summary.subject).values()]
    return f"{listed(names, most)} ({count(len(results), 'case')}): {stopped(reason)}"
