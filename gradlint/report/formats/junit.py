"""A report as JUnit XML: a suite for each probe, and a test case for each result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from gradlint.report import messages, summary, wording
from gradlint.report.baseline.compare import Changes
from gradlint.report.wording import printable
from gradlint.results import ReportRecord, Result

_TAGS = {"fail": "failure", "error": "error", "skip": "skipped"}


def _details(result: Result) -> str:
    lines = [messages.sentence(summary.Group([result], 1))]
    for tensor in *result.gradients, *result.outputs:
        name, *figures = wording.figures(tensor)
        named = ", ".join(map(" ".join, zip(wording.FIGURES, figures, strict=True)))
        lines.append(f"{tensor.status} {name}: {named}")
    return "\n".join(map(printable, filter(None, [*lines, result.note, messages.command(result)])))


def _case(result: Result, name: str, accepted: bool) -> Element:
    classname = f"gradlint.{printable(summary.subject(result))}"
    case = Element("testcase", classname=classname, name=printable(name), time=f"{result.seconds:.3f}")
    message = printable(result.message or result.cause or result.status)
    if accepted:
        SubElement(case, "skipped", message=f"Known from the baseline: {message}").text = _details(result)
    elif result.status == "skip":
        SubElement(case, "skipped", message=message)
    elif tag := _TAGS.get(result.status):
        SubElement(case, tag, message=message, type=printable(result.cause or result.status)).text = _details(result)
    elif result.status == "warn":
        SubElement(case, "system-out").text = f"warn: {_details(result)}"
    elif result.note:
        SubElement(case, "system-out").text = printable(result.note)
    return case


def _counted(element: Element, cases: Sequence[Element]) -> Element:
    tags = Counter(child.tag for case in cases for child in case)
    counts = {"tests": len(cases), "failures": tags["failure"], "errors": tags["error"], "skipped": tags["skipped"]}
    element.attrib |= {key: str(number) for key, number in counts.items()}
    element.set("time", f"{sum(float(case.attrib['time']) for case in cases):.3f}")
    return element


def _about_the_run(report: ReportRecord) -> list[Result]:
    """A run that examined nothing, or not all that it should, must not look green."""
    reasons = wording.caveats(report) + ["Nothing was judged."] * (not report.judged)
    message = " ".join(reasons)
    return [Result(id="run", probe="run", dtype="", status="error", message=message)] if reasons else []


def render(report: ReportRecord, changes: Changes | None = None) -> str:
    """With `changes` from a baseline, a failure that is neither new nor worse is skipped, with that as its reason."""
    regressions = {id(result) for result in changes.regressions} if changes else set()
    own = _about_the_run(report)
    several_seeds = len({result.seed for result in report.results if result.dtype}) > 1
    root, taken = Element("testsuites", name="gradlint"), Counter[str]()
    for probe, results in summary.grouped([*own, *report.results], summary.subject).items():
        suite = SubElement(root, "testsuite", name=printable(probe))
        properties = SubElement(suite, "properties")
        for key in "torch", "device":
            SubElement(properties, "property", name=key, value=printable(getattr(report.environment, key)))
        for result in results:
            name = " ".join([result.id, *wording.repetition(result, several_seeds)])
            taken[name] += 1
            known = changes is not None and id(result) not in regressions and all(result is not r for r in own)
            name += f" ({taken[name]})" if taken[name] > 1 else ""
            suite.append(_case(result, name, known and result.status in ("fail", "error")))
        _counted(suite, suite.findall("testcase"))
    indent(_counted(root, list(root.iter("testcase"))))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'
