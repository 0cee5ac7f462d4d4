"""What gradlint must know about particular entries of OpInfo, which are named here as OpInfo names them."""

# These arguments must stay on the host, whatever device the op runs on.
ON_HOST = {"tensor_split": ("arg1",)}

# The right-hand side of each solver.
RIGHT_HAND_SIDES = {
    **dict.fromkeys(("cholesky_solve", "triangular_solve", "lu_solve"), "input"),
    **dict.fromkeys(("linalg.solve", "linalg.solve_ex", "linalg.solve_triangular", "linalg.lstsq"), "arg1"),
    "linalg.lu_solve": "arg2",
}

# These ops have a gradient for their first results only. The rest are statistics, which their backward ignores.
DIFFERENTIATED_RESULTS = {
    **dict.fromkeys(
        ("native_layer_norm", "native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"), 1
    ),
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu": 1,
    "linalg.lstsq": 2,
}

# These take a symmetric matrix. OpInfo draws any matrix for them, and leaves it to its wrapper to add the transpose.
SYMMETRIC = ("linalg.eigh", "linalg.eigvalsh", "linalg.pinv.hermitian")

# Scaling leaves a domain that neither OpInfo nor a NaN tells of: probabilities that sum to 1, a variance over `eps`.
NOT_SCALED = ("nn.functional.ctc_loss", "nn.functional.gaussian_nll_loss")

# No sample of these can be judged, for this reason.
LEFT_OUT = {"as_strided.partial_views": "it reads memory that is no part of its input"}


def needs_wrapper(name: str) -> bool:
    """Says whether an op runs inside the wrapper that OpInfo gives it for `gradcheck`.

    That of a masked op leaves out the elements that the op does not define. The others would hide a part of
    the gradient, and the table of conventions makes them needless.
    """
    return name.startswith("masked.")
