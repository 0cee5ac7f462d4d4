"""What the step rules know about torch's public functions, by the names that `public_name` gives."""

from __future__ import annotations

from gradlint.op_rules.arithmetic import RECURRENT


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These hand a tensor's values to Python or NumPy. `float(x)` goes by the name of `x.float()`, but gives no tensor.
TO_PYTHON = _names("item tolist numpy array float")
# These return nothing, and yet change a tensor or the gradient mode.
GRAD_MODE_SWITCH = "_set_grad_enabled"
WITH_SIDE_EFFECTS = _names("setitem data= grad= _foreach_zero_ _foreach_mul_ _foreach_div_") | {GRAD_MODE_SWITCH}
# This stands for `torch.autograd.grad`, as an op from its outputs to the gradients.
AUTOGRAD_GRAD = "autograd.grad"
# These read only the shape, dtype or device of their tensors, or for `grad` give another tensor altogether.
READ_NO_VALUES = _names(
    """zeros_like ones_like full_like empty_like rand_like randn_like randint_like new new_zeros new_ones new_full
    new_empty new_empty_strided zero_ _foreach_zero_ data= grad= grad"""
)
# These read the values of their first tensor only.
READ_FIRST_TENSOR = _names("to type_as expand_as view_as reshape_as")

# These give a tensor another shape, and leave its elements in the same order.
RESHAPES = _names("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze ravel")
# These give the same values in the same places.
CASTS = _names("to type type_as float double half bfloat16 cpu cuda contiguous clone")
# Each element of the result of these is one element of their input.
REARRANGEMENTS = RESHAPES | CASTS | _names("transpose permute movedim moveaxis swapaxes swapdims t T mT")
# These only move values about, from any number of tensors.
COPIES = REARRANGEMENTS | _names("cat concat concatenate stack vstack copy_ getitem setitem chunk split unbind detach")

DETACHES = _names("detach detach_ data")

PLUS, MINUS = _names("add add_ radd"), _names("sub sub_ subtract")
ADDITIONS = PLUS | MINUS | _names("rsub cat stack")
MULTIPLICATIONS = _names("mul mul_ rmul multiply")
DIVISIONS = _names("div div_ truediv truediv_ divide true_divide")
SUMS, MEANS = _names("sum nansum"), _names("mean nanmean")
# This is a sum whose own node may also weigh its elements. So may the autograd nodes whose names start with these.
DOT = "dot"
WEIGHING_NODES = ("Mul", "Div", "Neg", "Where", "MaskedFill", "View", "ToCopy", "Dot")
# The ops of these autograd nodes are linear in all their inputs, and those of the second group in one factor.
LINEAR_NODES = tuple(
    f"{name}Backward"
    for name in _names(
        """Add Sub Rsub Neg Sum Mean View UnsafeView Squeeze Unsqueeze ToCopy Clone Cat Stack Slice Select Index
        MaskedSelect MaskedFill Where"""
    )
)
SCALING_NODES = ("MulBackward", "DivBackward", "DotBackward")

# Each element of the target of these is a class, unless it has the value of `ignore_index`.
CLASS_LOSSES = _names("cross_entropy nll_loss")
_OTHER_LOSSES = _names("binary_cross_entropy binary_cross_entropy_with_logits kl_div")

# These run along one of their input's first two dimensions, and take the other for the batch.
SEQUENCE_LAYERS = frozenset(RECURRENT) | {"multi_head_attention_forward"}
SOFTMAXES = _names("softmax log_softmax")
# In training, a batch norm saves these for its backward, which does not read them.
SAVED_BUT_UNREAD = ("running_mean", "running_var")

# The result of these jumps where an input crosses a threshold, so that one rounding can change it by much.
_JUMPS = _names(
    """sign sgn argmax argmin topk sort argsort kthvalue median mode round floor ceil trunc frac remainder fmod mod
    floordiv floor_divide gt ge lt le long int bucketize searchsorted multinomial bernoulli threshold hardshrink nms"""
)
# The gradient of these jumps in the same way.
_KINKS = _names(
    """relu relu6 leaky_relu prelu rrelu selu hardtanh hardswish hardsigmoid softshrink abs clamp clamp_min clamp_max clip
    max min amax amin maximum minimum cummax cummin l1_loss hinge_embedding_loss margin_ranking_loss multi_margin_loss
    triplet_margin_loss grid_sample roi_pool rnn_relu rnn_relu_cell embedding_bag"""
)


def has_jump(name: str) -> bool:
    return name.removesuffix("_") in _JUMPS or "fake_quantize" in name


def has_kink(name: str) -> bool:
    return name.removesuffix("_") in _KINKS or "max_pool" in name or has_jump(name)


def is_loss(name: str) -> bool:
    return name.endswith("_loss") or name in CLASS_LOSSES or name in _OTHER_LOSSES
