"""The axes: ways to vary a case that are written once and apply to every probe."""

EAGER = ("layout", "tile", "threshold", "long_sum", "values", "requires_grad", "history", "repeat", "autocast")
# These judge other derivatives than the gradient.
HIGHER_ORDER = ("forward_mode", "second_order")
ALL = (*EAGER, "compile", "largest", *HIGHER_ORDER)
