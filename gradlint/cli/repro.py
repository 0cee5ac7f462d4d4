"""`gradlint repro`."""

from __future__ import annotations

import shutil
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gradlint.cli import output
from gradlint.errors import InputError
from gradlint.report import store, summary
from gradlint.report.display import Report
from gradlint.results import Environment, Flags, Result
from gradlint.scan import shrink as onset
from gradlint.scan.config import values

SECONDS = 20


def _find(result_id: str, file: Path | None) -> tuple[Result, Report]:
    """The worst result with this id, or the first finding of this probe, in the newest run that has one."""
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


def _shrunk(result: Result, environment: Environment, seconds: float) -> Result:
    """The smallest case that still fails clearly, here and now."""
    from gradlint.scan.runner import DEFAULT_TIMEOUT, Runner

    asked = {"tf32": "tf32_matmul", "deterministic": "deterministic", "cudnn_benchmark": "cudnn_benchmark"}
    flags = Flags(**{name: True for name, key in asked.items() if environment.flags.get(key) is True})
    try:
        with Runner(environment.device, DEFAULT_TIMEOUT, flags) as runner:
            here = runner.environment
            if (here.torch, here.device_name, here.threads) != (
                environment.torch,
                environment.device_name,
                environment.threads,
            ):
                raise InputError("it was measured with another torch, device or thread count")
            (search,) = onset.shrink([result], runner.run, seconds, every_size=True)
    except InputError as error:
        output.say(f"note: the case was not shrunk: {error}")
        return result
    return search.clear.model_copy(update={"onset": search.onset(), "known_issue": result.known_issue})


def _tensors_beside(result: Result, path: Path | None) -> str | None:
    """Copies the tensors that `run` was asked to save to where the script will look for them."""
    if result.call is None or result.call.saved is None:
        return None
    source = Path(result.call.saved)
    if source.suffix != ".pt" or not source.is_file():
        output.say(f"warning: the saved tensors are gone from {source}, so the script draws stand-ins")
        return None
    if path is None:
        return str(source)
    copy = path.with_name(f"{path.stem}.tensors.pt")
    try:
        shutil.copyfile(source, copy)
    except OSError as error:
        raise InputError(f"{copy}: cannot write it: {error.strerror}") from None
    output.say(f"wrote {copy}, which holds data of your own run")
    return copy.name


def repro(
    result_id: Annotated[str, Argument(metavar="RESULT_ID", help="An id from `gradlint report`, or a probe.")],
    path: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="[default: stdout]")] = None,
    report: Annotated[Path | None, Option(metavar="FILE", help="A report to look in. [default: saved runs]")] = None,
    shrink: Annotated[bool, Option(help="Look for the smallest case that still fails.")] = True,
    timeout: Annotated[str, Option(metavar="SECONDS", help="The time limit for shrinking.")] = str(SECONDS),
) -> None:
    """Write a script that shows a finding, and needs only torch.

    It prints what torch gave against what was expected, and exits with a non-zero status while the fault is there.
    """
    from gradlint.repro.call_script import call_script
    from gradlint.repro.case_script import case_script

    with values.at("--timeout"):
        seconds = values.seconds(timeout)
    path = None if str(path) == "-" else path
    result, found = _find(result_id, report)
    ranks = {member.rank: member.environment for member in found.fleet}
    environment = ranks.get(result.rank or 0) or found.environment
    with values.at(result.id):
        if result.status == "skip":
            raise InputError(f"it was not judged, so there is nothing to reproduce: {result.message}")
        if result.fault:
            raise InputError("it is a simulated fault, so torch alone cannot show it")
        if result.call is not None:
            script = call_script(result, environment, _tensors_beside(result, path))
        elif result.op or result.probe in ("check", "worker") or not result.dtype:
            raise InputError("only a probe's case, or a finding in one of torch's own ops, has a reproducer")
        else:
            if shrink and onset.shrinkable(result):
                result = _shrunk(result, environment, seconds)
            script = case_script(result, environment)
    output.write(script, path)
    if path is not None:
        output.say(f"wrote {path}; run it with: python {path}")
