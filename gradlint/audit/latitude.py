"""Torch's own functions whose results may, by design, differ from those of a float64 run or from the derivative."""

from __future__ import annotations

from gradlint.audit.capture.invocation import Invocation

_NOT_DERIVATIVES = (
    "ctc_loss",  # assumes a log_softmax before it
    "gumbel_softmax",  # this and the next three go straight through
    "fake_quantize",
    "_fake_quantize",
    "fused_moving_avg_obs_fake_quant",
    "cholesky",  # this and the next four read one triangle, and give a symmetric gradient
    "linalg_cholesky",
    "linalg_eigvalsh",
    "linalg_matrix_sqrth",
    "linalg_pinv",
    "max_unpool",  # gives a gradient to values that a repeated index overwrote
    "as_strided_scatter",
)
_UP_TO_SIGNS = {"linalg_eigh", "linalg_svd", "linalg_qr", "svd", "qr", "svd_lowrank", "pca_lowrank", "lobpcg"}
# A sample's gradient comes from its distribution, not from the code that drew it.
_IMPLICIT = {"_Dirichlet", "_standard_gamma"}


def _rescales_rows(call: Invocation) -> bool:
    return bool(call.given.get("scale_grad_by_freq") or call.given.get("max_norm"))


def is_derivative(call: Invocation) -> bool:
    if call.name in _IMPLICIT or (call.name.startswith("embedding") and _rescales_rows(call)):
        return False
    return call.kind != "torch" or not call.name.startswith(_NOT_DERIVATIVES)


def ambiguity(call: Invocation) -> str:
    """Why no single result is the right one, if that is so."""
    return "its result is defined only up to signs" if call.kind == "torch" and call.name in _UP_TO_SIGNS else ""
