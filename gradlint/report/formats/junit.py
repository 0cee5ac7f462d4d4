"""Renders a report as JUnit XML, with a suite for each probe and a test case for each result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from gradlint.report import messages, summary, wording
from gradlint.report.baseline.compare import Changes
from gradlint.report.wording import printable
from gradlint.results import FAILURES, ReportRecord, Result


def _details(result: Result) -> str:
    lines = [messages.sentence(summary.Group([result], 1))]
    for tensor in result.tensors:
        name, *figures = wording.figures(tensor)
        named = ", ".join(map(" ".join, zip(wording.FIGURES, figures, strict=True)))
        lines.append(f"{tensor.status} {name}: {named}")
    return "\n".join(map(printable, filter(None, [*lines, result.note, messages.command(result)])))


def _case(result: Result, name: str, accepted: bool, newly_skipped: bool) -> Element:
    classname = f"gradlint.{printable(summary.subject(result))}"
    case = Element("testcase", classname=classname, name=printable(name), time=f"{result.seconds:.3f}")
    message = printable(result.message or result.cause or result.status)
    if result.is_of_step_rule and result.source:
        message = f"{printable(result.source)}: {message}"
    if newly_skipped:
        SubElement(case, "error", message=f"Judged in the baseline, and now skipped: {message}", type="unjudged")
    elif result.status == "skip":
        SubElement(case, "skipped", message=message)
    elif result.status in FAILURES and accepted:
        SubElement(case, "skipped", message=f"Known from the baseline: {message}").text = _details(result)
    elif result.status in FAILURES:
        tag = "failure" if result.status == "fail" else "error"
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


def _suite(name: str, cases: Sequence[Element], report: ReportRecord) -> Element:
    suite = Element("testsuite", name=printable(name))
    properties = SubElement(suite, "properties")
    for key in "torch", "device":
        SubElement(properties, "property", name=key, value=printable(getattr(report.environment, key)))
    suite.extend(cases)
    return _counted(suite, cases)


def render(report: ReportRecord, changes: Changes | None = None) -> str:
    """With `changes` from a baseline, a failure that is neither new nor worse is skipped, with that as its reason."""
    root = Element("testsuites", name="gradlint")
    # A run that examined nothing, or not all that it should, must not look green.
    reasons = wording.caveats(report) + ([] if report.judged else ["Nothing was judged."])
    # With a baseline, each gap that it does not accept is an error of its own.
    if report.coverage and report.coverage.gap and (changes is None or not report.coverage.backward_passes):
        reasons.append(wording.stated(report.coverage.gap))
    if report.obstructed and changes is None:
        reasons.append("Some cases could not be run.")
    if reasons:
        case = Element("testcase", classname="gradlint.run", name="run", time="0.000")
        SubElement(case, "error", message=printable(" ".join(reasons)), type="error")
        root.append(_suite("run", [case], report))
    regressed = {id(r.result) for r in changes.regressions if r.status in FAILURES} if changes else set()
    skipped = {id(result) for result in changes.newly_skipped} if changes else set()
    several_seeds, taken = len(summary.seeds(report.results)) > 1, Counter[str]()
    for probe, results in summary.grouped(report.results, summary.subject).items():
        cases = []
        for result in results:
            name = " ".join([result.id, *wording.repetition(result, several_seeds)])
            taken[name] += 1
            name += f" ({taken[name]})" if taken[name] > 1 else ""
            accepted = changes is not None and id(result) not in regressed
            cases.append(_case(result, name, accepted, id(result) in skipped))
        root.append(_suite(probe, cases, report))
    indent(_counted(root, list(root.iter("testcase"))))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'
