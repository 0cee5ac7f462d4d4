"""What the audit of one test came to. As JSON it passes from an xdist worker to the process that prints."""

from __future__ import annotations

from gradlint.report import messages, summary, wording
from gradlint.report.formats import layout
from gradlint.results import FAILURES, Coverage, Environment, Record, Result


class Outcome(Record):
    results: tuple[Result, ...] = ()
    # These are None for a test that made no backward pass.
    environment: Environment | None = None
    coverage: Coverage | None = None
    # This many backward passes came after the limit, and were only searched for new code.
    unwatched_passes: int = 0
    # This many more uses of a call that was judged were not judged on their own values.
    repeats: int = 0
    # It called `check` or `watch`, whose verdicts are the test's own business.
    checks_itself: bool = False
    # A marker turned its audit off.
    is_left_out: bool = False
    # It is marked xfail, or it passed though a `gradcheck` in it failed.
    expects_failure: bool = False

    @property
    def is_judged(self) -> bool:
        return bool(self.coverage and self.coverage.backward_checked)

    @property
    def has_gap(self) -> bool:
        return bool(self.unwatched_passes or (self.coverage and self.coverage.unjudged))

    def failures(self, fail_on: str) -> list[Result]:
        """Returns the results that fail a test under this value of `--gradlint-fail-on`."""
        statuses = {"never": (), "fail": FAILURES}.get(fail_on, (*FAILURES, "warn"))
        return [r for r in self.results if r.status in statuses or (r.unjudged and fail_on == "unjudged")]


def explanation(results: list[Result]) -> str:
    """Gives each finding with its line and the command to run next. pytest's short summary shows the first line."""
    groups, skips = summary.groups(results), summary.skips(results)
    lines = []
    for group in groups:
        lines += layout.paragraph(messages.sentence(group), group.status)
        lines += layout.command(messages.command(group.simplest))
    for reason, skipped in skips.items():
        lines += layout.paragraph(wording.folded(reason, skipped), "skip")
    first = groups[0].simplest if groups else results[0]
    headline = messages.headline(groups[0]) if groups else f"{first.op} was not judged"
    place = f", at {first.source}" if first.source else ""
    names = summary.distinct(result.op for result in results)
    advice = f"If that is meant, mark the test: @pytest.mark.gradlint(ignore={names!r})"
    return "\n\n".join([wording.printable(f"gradlint: {headline}{place}"), layout.text(lines), advice])
