"""`gradlint explain`."""

from __future__ import annotations

import inspect
from typing import Annotated

from typer import Argument

from gradlint.cli import options, output
from gradlint.errors import InputError, unknown
from gradlint.faults import FAULTS
from gradlint.probes import Probe
from gradlint.probes.registry import installed
from gradlint.report import known_issues as known
from gradlint.report.cause_advice import CAUSES
from gradlint.report.formats.layout import BLANK, Line, command, paragraph
from gradlint.report.rule_advice import DESCRIPTIONS
from gradlint.results import STEP_RULES, RuleName
from gradlint.scan.cases import configured
from gradlint.scan.config import values


def _section(title: str, lines: list[Line]) -> list[Line]:
    return [BLANK, *paragraph(title, style="bold"), *lines] if lines else []


def _runs(probe: type[Probe]) -> list[Line]:
    workload = configured(probe, {}).workload()
    against = "the same call in float64, which central differences vouch for"
    if workload.fixed or workload.reference:
        against = "gradlint's fixed kernel in float64" if workload.fixed else "a formula in plain torch, in float64"
    lines = paragraph(f"{', '.join(probe.targets)}, in {', '.join(probe.dtypes)}, against {against}.", " ")
    for name in probe.param_names():
        field = probe.model_fields[name]
        lines += paragraph(f"{options.flag(name)} {options.as_typed(field.default)}: {field.description or ''}", " ")
    return lines


def _if_it_fails(probe: type[Probe]) -> list[Line]:
    lines = paragraph("Get a script that needs only torch, to confirm the finding and to report it:", " ")
    lines += command("gradlint repro RESULT_ID -o repro.py")
    lines += paragraph("See what its cause means, and how to train around it:", " ") + command("gradlint explain CAUSE")
    if probe.cure:
        lines += paragraph("Where the finding names a cure, train with the fixed kernel:", " ")
        lines += command(f'with gradlint.patch("{probe.cure}"): ...')
    return lines


def _about_probe(probe: type[Probe]) -> list[Line]:
    what, *why = inspect.cleandoc(probe.__doc__ or "").split("\n\n")
    issues, faults = [], []
    for entry in known.entries():
        if probe.name in entry.probes:
            issues += paragraph(
                f"{entry.title} ({', '.join(entry.backends) or 'any device'}; {entry.versions}).", "  -"
            )
            issues += paragraph(entry.workaround, " ") + paragraph(entry.link, " ")
    for fault in FAULTS:
        if fault.probe == probe.name:
            faults += paragraph(fault.summary, " ") + command(f"gradlint probe {probe.name} --fault {fault.name}")
    return [
        *paragraph(f"{probe.name}: {what}", style="bold"),
        *_section("Why", [line for text in why for line in paragraph(text, " ")]),
        *_section("What it runs", _runs(probe)),
        *_section("If it fails", _if_it_fails(probe)),
        *_section("Known issues", issues),
        *_section("Simulated faults", faults),
    ]


def _about_rule(rule: RuleName) -> list[Line]:
    description = DESCRIPTIONS[rule]
    return [
        *paragraph(f"{rule}: {description.holds}", style="bold"),
        *_section("What it finds", paragraph(description.finds, " ")),
        *_section("What it cannot see", paragraph(description.misses, " ")),
        *_section("If a finding is meant", command(f"gradlint run --ignore {rule} train.py")),
    ]


def _spelling(name: str) -> str:
    """Returns one form for names that differ only in letter case, spaces, hyphens and underscores."""
    return values.plain(name).replace(" ", "_")


def explain(
    name: Annotated[
        list[str],
        Argument(metavar="NAME", autocompletion=options.complete_probe, help="A probe, a step rule or a cause."),
    ],
) -> None:
    """Say what a probe or a step rule examines, why, and what to do when it fails."""
    # A result's id starts with its probe or its step rule.
    text = " ".join(name).removeprefix(f"{STEP_RULES}/").partition("/")[0]
    for rule in RuleName:
        if _spelling(rule) == _spelling(text):
            return output.show(_about_rule(rule))
    for cause, (meaning, advice) in CAUSES.items():
        if _spelling(cause) == _spelling(text):
            return output.show([*paragraph(f"{cause}: {meaning}"), BLANK, *paragraph(advice)])
    if _spelling(text) not in (*installed().probes, *installed().broken):
        raise InputError(unknown("probe, rule or cause", text, (*installed().probes, *map(str, (*RuleName, *CAUSES)))))
    return output.show(_about_probe(installed().find(_spelling(text))))
