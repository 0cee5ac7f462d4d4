"""`gradlint repro`."""

from __future__ import annotations

import shutil
from difflib import get_close_matches
from operator import attrgetter
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gradlint.cli import output
from gradlint.cli.exits import ExitStatus
from gradlint.cli.formats import refuse_to_overwrite
from gradlint.errors import InputError
from gradlint.report import store, summary
from gradlint.report.display import Report
from gradlint.results import Environment, Flags, Kind, Result
from gradlint.scan import shrink as onset
from gradlint.scan.config import values

SHRINK_SECONDS = 20
RUN_SECONDS = 300


def _find(result_id: str, file: Path | None) -> tuple[Result, Report]:
    """Returns the worst result with this id, or the first finding of this probe, in the newest run that has one."""
    known: list[str] = []
    for path in [file] if file else store.saved():
        report = store.load(path)
        if found := [result for result in report.results if result.id == result_id]:
            return min(found, key=summary.severity), report
        if groups := summary.groups([result for result in report.findings if summary.subject(result) == result_id]):
            return groups[0].simplest, report
        known = known or [result.id for result in report.findings or report.results]
    if not known:
        raise InputError(
            f"{file} has no results" if file else "no run is saved in this folder; run `gradlint scan` first"
        )
    alike = [name for name in known if name.partition("/")[0] == result_id.partition("/")[0]] or known
    nearest = get_close_matches(result_id, alike[:2000], n=1, cutoff=0.5 if alike is known else 0.0)
    hint = f"did you mean {nearest[0]!r}?" if nearest else "`gradlint report -v` lists them"
    raise InputError(f"no saved result has the id {result_id!r}; {hint}")


def _flags_of(environment: Environment) -> Flags:
    """Returns the flags that give a worker the settings of this environment."""
    recorded = environment.flags
    chosen = {name: True for name in ("deterministic", "cudnn_benchmark") if recorded.get(name) is True}
    # By default TF32 is off for matrix products and on for convolutions.
    if recorded.get("tf32_matmul") is True:
        chosen["tf32"] = True
    elif recorded.get("tf32_conv") is False:
        chosen["tf32"] = False
    return Flags(**chosen)


def _shrunk(result: Result, environment: Environment, seconds: float) -> Result:
    """Returns the smallest case that still fails clearly on this machine."""
    from gradlint.scan.runner import Runner

    try:
        with Runner(environment.device, flags=_flags_of(environment)) as runner:
            setup = attrgetter("torch", "device_name", "threads")
            if setup(runner.environment) != setup(environment):
                raise InputError("it was measured with another torch, device or thread count")
            (search,) = onset.shrink([result], runner.run, seconds, every_size=True)
    except InputError as error:
        output.say(f"note: the case was not shrunk: {error}")
        return result
    return search.clear.model_copy(update={"onset": search.onset(), "known_issue": result.known_issue})


def _saved_tensors(result: Result) -> Path | None:
    from gradlint.repro import known_values

    if result.call is None or result.call.saved is None:
        return None
    path = known_values.tensors_file(result.call.saved)
    if path is None:
        output.say(f"warning: the saved tensors are gone from {result.call.saved}, so the script draws stand-ins")
    return path


def _copy(source: Path, target: Path) -> None:
    try:
        shutil.copyfile(source, target)
    except OSError as error:
        raise InputError(f"{target}: cannot write it: {error.strerror}") from None


def repro(
    result_id: Annotated[str, Argument(metavar="RESULT_ID", help="An id from `gradlint report`, or a probe.")],
    path: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="[default: stdout]")] = None,
    report: Annotated[Path | None, Option(metavar="FILE", help="A report to look in. [default: saved runs]")] = None,
    shrink: Annotated[bool, Option(help="Look for the smallest case that still fails.")] = True,
    timeout: Annotated[str, Option(metavar="SECONDS", help="The time limit for shrinking.")] = str(SHRINK_SECONDS),
    run_timeout: Annotated[str, Option(metavar="SECONDS", help="The time limit for the script.")] = str(RUN_SECONDS),
) -> ExitStatus:
    """Write a script that shows a finding, and needs only torch.

    It prints what torch gave against what was expected, and exits with a non-zero status while the fault is there.
    gradlint runs it first, and exits with status 3 if it does not show the finding or cannot be run here.
    """
    from gradlint.repro import confirm, known_values, script

    with values.at("--timeout"):
        shrink_seconds = values.seconds(timeout)
    with values.at("--run-timeout"):
        run_seconds = values.seconds(run_timeout)
    path = None if str(path) == "-" else path
    refuse_to_overwrite(path, report)
    result, found = _find(result_id, report)
    ranks = {member.rank: member.environment for member in found.fleet}
    environment = ranks.get(result.rank or 0) or found.environment
    with values.at(result.id):
        if result.status == "skip":
            raise InputError(f"it was not judged, so there is nothing to reproduce: {result.message}")
        if result.fault:
            raise InputError("it is a simulated fault, so torch alone cannot show it")
        if result.is_of_step_rule:
            raise InputError(f"the fault is in the training script itself; see `gradlint explain {result.op}`")
        if result.call is None and result.kind is not Kind.CASE:
            raise InputError("only a probe's case, or a finding in one of torch's own ops, has a reproducer")
        known_values.check(result, environment)  # before shrinking, which runs the case
        if result.call is None and shrink and onset.shrinkable(result):
            result = _shrunk(result, environment, shrink_seconds)
        tensors = _saved_tensors(result)
        code = script.code(result, environment, str(tensors.resolve()) if tensors else None)
        problem = confirm.problem(code, result, environment, run_seconds, saved=tensors is not None)
    if tensors and path:
        copy = path.with_name(f"{path.stem}.tensors.pt")
        _copy(tensors, copy)
        output.say(f"wrote {copy}, which holds data of your own run")
        code = script.code(result, environment, copy.name)
    remarks = [f"WARNING: {problem}"] if problem else []
    if result.call is not None and tensors is None:
        remarks.append("The values are stand-ins with the mean, spread, range and masks of the real ones.")
    output.write(script.header(result, environment, remarks) + code, path)
    if path is not None:
        output.say(f"wrote {path}; run it with: python {path}")
    if problem:
        output.say(f"warning: {problem}")
        return ExitStatus.UNJUDGED
    output.say(
        f"ran the script here, and it {'agrees with the pass' if result.status == 'pass' else 'shows the finding'}"
    )
    return ExitStatus.OK
