"""Find out whether PyTorch computes gradients correctly on your device.

PYTEST_DONT_REWRITE keeps pytest from warning, in a program that imported this package first, that it came too late.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradlint import ops
    from gradlint.audit.session import watch
    from gradlint.checking.api import assert_gradients, check
    from gradlint.fixes.patch import patch
    from gradlint.report.display import Report
    from gradlint.results import Result

__all__ = ["Report", "Result", "assert_gradients", "check", "ops", "patch", "watch"]

# Loaded on first use, so that importing the package does not import torch.
_HOMES = {
    "Report": "gradlint.report.display",
    "Result": "gradlint.results",
    "assert_gradients": "gradlint.checking.api",
    "check": "gradlint.checking.api",
    "patch": "gradlint.fixes.patch",
    "watch": "gradlint.audit.session",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("gradlint.ops")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'gradlint' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
