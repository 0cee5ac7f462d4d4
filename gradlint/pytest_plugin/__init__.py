"""`pytest --gradlint`: audits the backward passes that each test makes.

pytest imports this file on every run, so it only declares the options and the marker. The rest is imported once the
flag is given, and torch once a test is about to run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradlint", "checking gradients against float64")
    group.addoption(
        "--gradlint", action="store_true", help="Audit each test's backward passes, and fail it on a wrong gradient."
    )
    group.addoption(
        "--gradlint-ignore",
        action="append",
        default=[],
        metavar="NAME,..",
        help="Ops or Functions not to judge, named as in the report.",
    )
    group.addoption(
        "--gradlint-fail-on",
        choices=("fail", "warn", "unjudged", "never"),
        default="fail",
        help="What fails a test: a wrong gradient (the default), also a warning, also an unjudged call, or nothing.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "gradlint(skip=False, ignore=(), references=None, memory=4096): how `--gradlint` audits this test",
    )
    if config.getoption("--gradlint"):
        import pytest

        if int(pytest.__version__.partition(".")[0]) < 8:
            raise pytest.UsageError(f"--gradlint needs pytest 8 or later, and this is {pytest.__version__}")
        from gradlint.pytest_plugin.hooks import Plugin

        config.pluginmanager.register(Plugin(config), "gradlint-audit")
