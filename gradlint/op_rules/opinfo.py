"""What gradlint must know about particular entries of OpInfo, which are named here as OpInfo names them."""

# These arguments must stay on the host, whatever device the op runs on.
ON_HOST = {"tensor_split": ("arg1",)}

# The right-hand side of each solver.
RIGHT_HAND_SIDES = {
    **dict.fromkeys(("cholesky_solve", "triangular_solve", "lu_solve"), "input"),
    **dict.fromkeys(("linalg.solve", "linalg.solve_ex", "linalg.solve_triangular", "linalg.lstsq"), "arg1"),
    "linalg.lu_solve": "arg2",
}

# No sample of these can be judged, for this reason.
LEFT_OUT = {"as_strided.partial_views": "it reads memory that is no part of its input"}


def needs_wrapper(name: str) -> bool:
    """Says whether an op runs inside the wrapper that OpInfo gives it for `gradcheck`.

    That of a masked op leaves out the elements that the op does not define. The others make a matrix symmetric or
    triangular, which would hide a part of the gradient, and the table of conventions makes them needless.
    """
    return name.startswith("masked.")
