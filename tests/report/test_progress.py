import io
import sys
from types import SimpleNamespace

import pytest

from gradlint.report import progress
from gradlint.results import Result


@pytest.fixture
def run(monkeypatch):
    """Feeds the display one result every `seconds`, by a clock of the test's own. The first is a finding."""
    now = [0.0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def feed(total, done, seconds):
        with progress.progress(total) as on_result:
            for number in range(done):
                now[0] += seconds
                on_result(Result(id="a", probe="a", dtype="float32", status="pass" if number else "fail"))

    return feed


def test_a_log_gets_the_time_left_once_a_minute(run, capsys):
    run(1000, 31, 4)
    assert capsys.readouterr().err.splitlines() == [
        "gradlint: 15 of 1,000 cases, 1 finding, about 1 h 6 min left",
        "gradlint: 30 of 1,000 cases, 1 finding, about 1 h 5 min left",
    ]


def test_a_short_scan_logs_nothing(run, capsys):
    run(100, 100, 0.5)
    assert capsys.readouterr() == ("", "")


def test_a_terminal_shows_the_time_left(run, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    run(40, 10, 1)
    assert "1 finding, about 30 s left" in terminal.getvalue()
