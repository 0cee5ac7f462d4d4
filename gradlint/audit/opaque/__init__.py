"""Judges the calls whose code gradlint does not know: custom Functions and ops, TorchScript and compiled graphs."""

from gradlint.audit.opaque.captures import OpaqueCapture, is_opaque
from gradlint.audit.opaque.judge import check, formula_of, guarded, verdict_on

__all__ = ["OpaqueCapture", "check", "formula_of", "guarded", "is_opaque", "verdict_on"]
