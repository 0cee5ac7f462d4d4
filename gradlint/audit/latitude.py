"""Torch's own functions whose results may, by design, differ from those of a float64 run or from the derivative."""

from __future__ import annotations

from gradlint.audit.invocation import Invocation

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


def is_derivative(call: Invocation) -> bool:
    return call.kind != "torch" or not call.name.startswith(_NOT_DERIVATIVES)


def ambiguity(call: Invocation) -> str:
    """Why no single result is the right one, if that is so."""
    return "its result is defined only up to signs" if call.kind == "torch" and call.name in _UP_TO_SIGNS else ""
