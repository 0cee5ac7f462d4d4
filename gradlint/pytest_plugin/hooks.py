"""The pytest hooks that run an audit around each test, and report on it."""

from __future__ import annotations

from collections.abc import Generator
from datetime import datetime, timezone
from shlex import join
from time import monotonic
from typing import TYPE_CHECKING, Any

import pytest

from gradlint.audit.settings import Settings
from gradlint.errors import InputError
from gradlint.pytest_plugin.outcome import Outcome, explanation
from gradlint.pytest_plugin.tally import Tally
from gradlint.pytest_plugin.unnoticed import unnoticed
from gradlint.report import store
from gradlint.report.formats import layout

if TYPE_CHECKING:
    from gradlint.pytest_plugin.audit import Audit

_MARKER_KEYWORDS = ("skip", "ignore", "references", "memory")
# The attribute of a test's report that holds its Outcome as JSON. xdist sends it along with the report.
_ATTRIBUTE = "gradlint_outcome"
_OUTCOME = pytest.StashKey[Outcome]()


def _settings(item: pytest.Item) -> Settings | None:
    """Reads the option and the test's markers, of which the closest wins. Returns None for a test to leave out."""
    ignore = [name.strip() for names in item.config.getoption("--gradlint-ignore") for name in names.split(",")]
    given: dict[str, Any] = {}
    for marker in item.iter_markers("gradlint"):
        if wrong := [*marker.args, *(name for name in marker.kwargs if name not in _MARKER_KEYWORDS)]:
            raise InputError(f"it takes the keywords {', '.join(_MARKER_KEYWORDS)}, and not {wrong[0]!r}")
        names = marker.kwargs.get("ignore", ())
        names = names if isinstance(names, list | tuple | set) else [names]
        if not all(isinstance(name, str) for name in names):
            raise InputError(f"ignore takes names as the report gives them, not {marker.kwargs['ignore']!r}")
        ignore += names
        given = dict(marker.kwargs) | given
    if given.get("skip"):
        return None
    if not isinstance(memory := given.get("memory", Settings.memory), int):
        raise InputError(f"memory is a number of MiB, not {memory!r}")
    return Settings(ignore=tuple(ignore), references=given.get("references") or {}, memory=memory)


class Plugin:
    def __init__(self, config: pytest.Config) -> None:
        self._fail_on: str = config.getoption("--gradlint-fail-on")
        self._is_worker = hasattr(config, "workerinput")
        self._audit: Audit | None = None
        self._tally = Tally()
        self._created, self._started = datetime.now(timezone.utc).isoformat(timespec="seconds"), monotonic()
        self._last_lines: list[str] = []

    def _abandon(self) -> None:
        audit, self._audit = self._audit, None
        if audit:
            audit.abandon()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        """The audit begins before the fixtures, since one may make the forward pass, or the backward pass too."""
        __tracebackhide__ = True
        problem = self._start(item)
        # pytest's own setup must run in any case, since its teardown will.
        yield
        if problem:
            pytest.fail(problem, pytrace=False)

    def _start(self, item: pytest.Item) -> str:
        """Returns what keeps the audit from starting, if anything does."""
        try:
            settings = _settings(item)
        except InputError as error:
            return f"pytest.mark.gradlint: {error}"
        if settings is None:
            return ""
        # A test module may set variables that torch reads as it is imported, so this waits until after collection.
        try:
            with unnoticed():
                from gradlint.pytest_plugin.audit import Audit
        except ImportError as error:
            return f"--gradlint cannot audit this test: {error}"

        audit = Audit(settings)
        try:
            audit.start()
        except InputError:  # A fixture of a wider scope has a `watch` block open.
            item.stash[_OUTCOME] = Outcome(checks_itself=True)
        else:
            self._audit = audit
        return ""

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        """The checks run before the teardown, while all that the fixtures have set up is still there."""
        __tracebackhide__ = True
        try:
            yield
        except (KeyboardInterrupt, pytest.exit.Exception):
            self._abandon()
            raise
        finally:
            audit, self._audit = self._audit, None
            if audit:
                item.stash[_OUTCOME] = audit.finish()
            item.stash.setdefault(_OUTCOME, Outcome(is_left_out=True))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """This wraps the hooks for xfail and unittest, so that it sees the outcome that the test has by itself."""
        report = yield
        if report.when == "setup" and not report.passed:
            self._abandon()
        # A subtest is reported while its test still runs.
        if report.when != "call" or self._audit or _OUTCOME not in item.stash:
            return report
        outcome = item.stash[_OUTCOME]
        del item.stash[_OUTCOME]
        is_expected = hasattr(report, "wasxfail") or outcome.expects_failure
        if report.failed and (findings := [result for result in outcome.results if result.is_finding]):
            add_section = getattr(report.longrepr, "addsection", None)
            if add_section:
                add_section("gradlint", explanation(findings))
            else:
                report.sections.append(("gradlint", explanation(findings)))
        elif report.passed and not is_expected and (failures := outcome.failures(self._fail_on)):
            report.outcome, report.longrepr = "failed", explanation(failures)
        if outcome.coverage or not report.skipped or is_expected:
            setattr(report, _ATTRIBUTE, outcome.model_dump_json(exclude_defaults=True))
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        """With `--setup-only`, no test is called."""
        self._abandon()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._is_worker and (text := vars(report).pop(_ATTRIBUTE, None)):
            self._tally.add(report.nodeid, Outcome.model_validate_json(text), report.failed)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._abandon()
        if report := self._tally.report():
            about = {
                "command": join(["pytest", *map(str, session.config.invocation_params.args)]),
                "created": self._created,
                "seconds": monotonic() - self._started,
                "partial": session.exitstatus == pytest.ExitCode.INTERRUPTED,
            }
            try:
                store.save(store.encodable(report.model_copy(update=about)))
                self._last_lines.append("`gradlint report` shows the saved report.")
            except InputError as error:
                self._last_lines.append(f"The report was not saved: {error}")
        option = session.config.option
        if self._is_worker or option.collectonly or getattr(option, "setuponly", False) or self._tally.has_judged:
            return
        self._last_lines.append("Nothing was judged.")
        if session.exitstatus == pytest.ExitCode.OK and self._fail_on != "never":
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
            self._last_lines[-1] = "Nothing was judged, so the exit status is 5, as when pytest finds no tests."

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._last_lines:
            terminalreporter.section("gradlint")
            for line in [*layout.text(self._tally.lines()).splitlines(), *self._last_lines]:
                terminalreporter.line(line)
