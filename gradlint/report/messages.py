"""Writes the sentences that every format uses for a finding, as plain text."""

from __future__ import annotations

import json
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from gradlint.report import conditions, cures, summary
from gradlint.report.cause_advice import CAUSES
from gradlint.report.stock.labels import novelty
from gradlint.report.summary import Group
from gradlint.report.wording import count, deviation, error, listed, printable, share, shell, stated, stopped, verdict
from gradlint.results import FINDINGS, Cause, Environment, Kind, ReportRecord, Result

_MOST_CONDITIONS = 3
# Where the fault lies, by the status of the control, which is the fixed kernel on the same case.
_BLAME = {
    "pass": "The fixed kernel passes, so the fault is in the library.",
    "warn": "The fixed kernel loses precision here too.",
    "fail": "The fixed kernel fails too, so suspect the hardware or its driver.",
}


class Item(NamedTuple):
    """One entry of a list: a status or other short label, the text, and the command to run next."""

    lead: str
    text: str
    command: str = ""


def trigger(result: Result) -> str:
    """Returns the module of a finding in the user's own training, or else the conditions of its case."""
    return result.module or ", ".join(result.conditions)


def onset(group: Group) -> str:
    """The search tried only the simplest case, so the sentence speaks of that one, and not of the group."""
    found = group.simplest.onset
    if not (found and found.trigger):
        return ""
    # What a sweep says is drawn from all of the group's cases.
    is_of_group = len(group.results) == 1 or group.simplest.kind is Kind.CHECK
    return f"{'It shows' if is_of_group else 'That case shows it'} {found.trigger}."


def _smallest(group: Group) -> str:
    """A sweep has no reproducer, so its smallest failing case is given in words."""
    found = group.simplest.onset
    if not (found and group.simplest.kind is Kind.CHECK):
        return ""
    settings = [f"{name} = {value}" for name, value in found.case.params.items()]
    settings += [conditions.in_words(axis, level) for axis, level in found.case.axes.items() if axis != "repeat"]
    return f"The smallest failing case has {', '.join(settings)}." if found.case.params else ""


def known(result: Result) -> str:
    if not (issue := result.known_issue):
        return ""
    return f"Like a known issue: {issue.title} ({issue.versions}), {issue.link} Workaround: {issue.workaround}"


def blame(result: Result) -> str:
    """Says where the fault lies, going by how the fixed kernel did on the same case."""
    return "" if result.fault else _BLAME.get(result.control or "", "")


def cure(group: Group) -> str:
    """Gives a cure that worked, preferably on the simplest case, and the same change in the user's own code."""
    cured = [result for result in (group.simplest, *group.results) if result.cure and not result.fault]
    if not cured:
        return ""
    name, change, number = str(cured[0].cure), cured[0].change, sum(bool(result.cure) for result in group.results)
    text = f"Cure: gradlint.patch({json.dumps(name)}) runs it {cures.in_words(name)}"
    text += "." if number == len(group.results) else f"; {number:,} of these cases have a cure."
    return f"{text} Or in your own code: `{change}`" if change else text


def remedy(group: Group) -> str:
    """Says what to change where no cure was shown to work, unless a known issue says so."""
    first = group.simplest
    if first.fault or first.kind is not Kind.CASE or any(result.cure or result.known_issue for result in group.results):
        return ""
    return CAUSES[Cause(first.cause)][1] if first.cause in set(Cause) else ""


def on_cpu(findings: Sequence[Result]) -> str:
    """Says whether the CPU has these findings of an accelerator too."""
    only_here = sum(result.on_cpu is False for result in findings)
    there_too = sum(result.on_cpu is True for result in findings)
    places = [(only_here, "this device only"), (there_too, "the CPU too")]
    found = [f"on {place}" + (f" in {count(n, 'case')}" if n < len(findings) else "") for n, place in places if n]
    return f"It shows {', and '.join(found)}." if found else ""


def _labels(group: Group, environment: Environment) -> list[str]:
    known = "Stock torch is known to have this." if group.is_known else novelty(group.simplest, environment)
    return [known, on_cpu(group.results)]


def headline(group: Group) -> str:
    return group.label + (f" in {', '.join(group.dtypes)}" if group.dtypes else "") + f": {group.cause}"


def _place(group: Group) -> str:
    """Names the module, source line and rank of the group's simplest case."""
    first = group.simplest
    modules = summary.distinct(result.module for result in (first, *group.results))
    places = [f"in module {listed(modules, 3)}"] if modules else []
    places += [f"at {first.source}"] if first.source else []
    places += [f"on rank {first.rank}" + (f" ({first.host})" if first.host else "")] if first.rank is not None else []
    return " ".join(places)


def _has_wrong_tensor(result: Result) -> bool:
    return any(tensor.status in FINDINGS for tensor in result.tensors)


def _wrong_elsewhere(group: Group) -> str:
    """A bad write is a finding even where the results are right, as they may be in the simplest case alone."""
    wrong = sorted(filter(_has_wrong_tensor, group.results), key=summary.severity)
    if _has_wrong_tensor(group.simplest) or not (tensor := wrong[0].worst_comparison if wrong else None):
        return ""
    return f"Results are wrong in {count(len(wrong), 'other case')}, at worst in {tensor.name} ({deviation(tensor)})."


def _at_worst(group: Group) -> str:
    """Gives the group's largest error where the simplest case, which the message describes, is much milder."""
    simplest, worst = group.simplest.worst_comparison, group.worst.worst_comparison
    if not (simplest and worst and worst.error and worst.error > 2 * (simplest.error or inf)):
        return ""
    size = f"{100 * worst.error:.3g}%" if worst.error < 1 else f"{error(worst.error)} times the exact result"
    return f"The error reaches {size}."


def sentence(group: Group, environment: Environment | None = None) -> str:
    """Says what was found, under which conditions, where the fault lies and what cures it.

    With the `environment` of a labelled scan, it also says whether the finding is known.
    """
    first, text = group.simplest, headline(group)
    if first.is_of_step_rule:
        return stopped(f"{first.op} {_place(group)}: {first.message}")
    if group.judged > 1 and not first.history:
        text += f", in {len(group.results):,} of {count(group.judged, 'case')}"
    is_single = len(group.results) == 1
    if phrases := conditions.shared(group.results)[:_MOST_CONDITIONS]:
        text += f", {'with' if is_single else 'all with'} {' and '.join(phrases)}"
    is_one_of_many = first.kind in (Kind.CASE, Kind.CHECK) and bool(first.message) and not is_single
    place = _place(group) or ("in the simplest" if is_one_of_many else "")
    found = ": ".join(filter(None, (place, first.message.strip())))
    parts = [
        text,
        stated(found),
        onset(group),
        _wrong_elsewhere(group) or _at_worst(group),
        _smallest(group),
        *(_labels(group, environment) if environment else ()),
    ]
    parts += [blame(first), cure(group), remedy(group) if environment else ""]
    parts += summary.distinct(map(known, (first, *group.results)))[:2]
    return " ".join(stopped(part) for part in parts if part)


def sensitivity(results: Sequence[Result]) -> str:
    """Says how much the passes among `results` saw, in their weakest tensor. Older reports do not record this."""
    tensors = [tensor for result in results if result.status == "pass" for tensor in result.tensors]
    parts = []
    if resolutions := [(tensor.resolution, tensor.name) for tensor in tensors if tensor.resolution is not None]:
        loosest, name = max(resolutions)
        parts.append(f"held to a relative error of {error(loosest)} at worst (in {name})")
    if shares := [tensor.examined for tensor in tensors if tensor.examined is not None]:
        least = min(shares)
        parts.append(
            "compared in every element" if least == 1 else f"compared in at least {share(least)} of its elements"
        )
    devices = summary.distinct(r.reference_device for r in results if r.reference_device != "cpu")
    where = f" The float64 reference ran on {listed(devices, 3)}." if devices else ""
    return f"Each passing tensor was {', and '.join(parts)}.{where}" if parts else ""


def brief(report: ReportRecord) -> str:
    reasons = [sentence(group) for group in summary.groups(report.results)] or list(summary.skips(report.results))
    return printable(f"<Report: {' '.join([verdict(report), *reasons[:1]])}>")


def command(result: Result) -> str:
    """Returns the command to run next, or "" where there is none."""
    if result.kind is Kind.PROBE:
        return shell("list")
    if result.is_of_step_rule:
        return shell("explain", summary.subject(result))
    if result.kind is Kind.CASE or result.call:
        return shell("explain", result.probe) if result.fault else shell("repro", result.id)
    # There is no case to run again, because the function is the user's own or no case repeats the crash.
    return shell("explain", result.cause) if result.cause else ""
