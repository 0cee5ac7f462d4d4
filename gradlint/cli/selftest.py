"""`gradlint selftest`."""

from __future__ import annotations

import typer

from gradlint.cli import options, output, printing
from gradlint.cli.exits import ExitStatus, FailOn, outcome_of
from gradlint.faults import FAULTS, NONE, Fault
from gradlint.probes.registry import installed
from gradlint.report import wording
from gradlint.report.formats import json, layout
from gradlint.report.progress import progress
from gradlint.results import Case, Result, Status
from gradlint.scan.cases import configured, make_case
from gradlint.scan.config.model import Config


def _case(fault: Fault, name: str, seed: int) -> Case:
    return make_case(configured(installed().find(fault.probe), fault.trigger), seed=seed, fault=name)


def judged(fault: Fault, faulty: Result | None, correct: Result | None) -> tuple[Status, str]:
    """Returns a status and a sentence that say whether the probe told this fault from the correct kernel."""
    if faulty is None or correct is None:
        return "skip", "It did not run."
    for result in (faulty, correct):
        if result.status in ("skip", "error"):
            return result.status, result.message
    if faulty.status != "fail":
        return "fail", f"MISSED: the fault's status is {faulty.status}."
    if faulty.cause != fault.cause:
        return "fail", f"Caught, but as {faulty.cause!r} and not as {fault.cause!r}."
    if correct.status != "pass":
        return "fail", f"FALSE ALARM: the correct kernel's status is {correct.status}. {correct.message}"
    return "pass", f"Caught as {faulty.cause}: {faulty.message}. The correct kernel passes."


def _command(fault: Fault) -> str:
    flags = [part for name, value in fault.trigger.items() for part in (options.flag(name), str(value))]
    return wording.shell("probe", fault.probe, "--fault", fault.name, *flags)


def selftest(
    device: options.Device = None,
    seed: options.Seed = None,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
    verbose: options.Verbose = 0,
) -> None:
    """Prove that the probes catch known faults.

    Each fault is simulated on top of a correct kernel. It must fail with the right cause, and the correct kernel must
    pass the same case. This says nothing about torch's own kernels, and is not saved.
    """
    from gradlint.scan.runner import Runner

    config = Config({}, **options.settings(device=device, seed=seed, timeout=timeout))
    pairs = [(_case(fault, fault.name, config.seed), _case(fault, NONE, config.seed)) for fault in FAULTS]
    cases = [case for pair in pairs for case in pair]
    with Runner(config.device, config.timeout) as runner, progress(len(cases)) as advance:
        report = runner.report(cases, on_result=advance, command="gradlint selftest")

    results = {(result.id, result.fault): result for result in report.results}
    lines = layout.paragraph(f"Simulated faults, with {wording.environment(report)[0]}", style="bold")
    statuses = []
    for fault, pair in zip(FAULTS, pairs, strict=True):
        status, text = judged(fault, *(results.get((case.id, case.fault)) for case in pair))
        statuses.append(status)
        lines += [layout.BLANK, *layout.paragraph(f"{fault.probe}: {fault.name}", status, "bold")]
        lines += layout.paragraph(f"{fault.summary} {text}" if verbose else text, " ")
        lines += layout.command(_command(fault)) if verbose or status != "pass" else []
    ending = outcome_of(statuses, report.partial, FailOn.fail)
    if ending.status == ExitStatus.FINDINGS:
        ending = ending._replace(meaning="a probe cannot be trusted here")
    elif ending.status == ExitStatus.OK:
        ending = ending._replace(meaning="the probes that ran can see" if "skip" in statuses else "the probes can see")
    totals = f"{statuses.count('pass')} of {len(FAULTS)} faults caught"
    if as_json:
        output.write(json.render(report))
    else:
        output.show([*lines, layout.BLANK, *printing.last_line(totals, ending)])
    raise typer.Exit(ending.status)
