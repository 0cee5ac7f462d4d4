"""The axes: ways to vary a case that are written once and apply to every probe."""

EAGER = ("layout", "tile", "threshold", "long_sum", "values", "requires_grad", "history", "repeat", "autocast")
ALL = (*EAGER, "compile", "largest")
