from itertools import count
from types import SimpleNamespace

import pytest

from gradlint.scan.runner import clock


@pytest.mark.parametrize(
    ("share", "gap", "expected"),
    [
        pytest.param(0.0, 0.5, 20, id="blocked"),
        pytest.param(8.0, 0.5, 20, id="spinning on eight cores"),
        pytest.param(0.25, 0.5, 80, id="starved"),
        pytest.param(0.04, 0.5, 200, id="polling"),
        pytest.param(0.0, 3600, 20 * 3600, id="suspended"),
    ],
)
def test_wall_seconds_before_a_limit_of_20_expires(monkeypatch, share, gap, expected):
    now = 0.0
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(clock, "_processor_seconds", lambda pids: share * now)
    timer = clock.Clock(20, [])
    for now in count(gap, gap):  # noqa: B007 (the patched functions read it)
        if timer.expired():
            break
    assert timer.elapsed == pytest.approx(expected, rel=0.05)
