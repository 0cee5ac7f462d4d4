"""The grouped matrix product of a mixture of experts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, cycle, islice, pairwise
from typing import TYPE_CHECKING, Literal

from pydantic import Field, model_validator

from gradlint.probes import Input, Probe, Unsupported, Workload, size
from gradlint.probes.availability import refusing

if TYPE_CHECKING:
    from torch import Tensor

# The kernels need each row to start on a multiple of 16 bytes, which is this many half-precision elements.
ALIGNMENT = 8
# The groups take these shares of the tokens in turn.
SHARES = {"uneven": (5, 1, 9, 3), "gaps": (5, 0, 9, 3), "empty-ends": (0, 7, 3, 0)}
STRIDE_REFUSALS = ("16 bytes", "16-byte-aligned", "Invalid strides/sizes")
COMPILER_REFUSALS = ("Expected inputs of BF16 type", "to be BFloat16 or supported Float16", "requires cuBLASLt grouped")


def grouped_mm(input: Tensor, mat2: Tensor, ends: tuple[int, ...] | None, stored_transposed: bool) -> Tensor:
    import torch
    import torch.nn.functional as F

    offs = None if ends is None else torch.tensor(ends, dtype=torch.int32, device=input.device)
    return F.grouped_mm(input, mat2.mT if stored_transposed else mat2, offs=offs)


def formula(input: Tensor, mat2: Tensor, ends: tuple[int, ...] | None, stored_transposed: bool) -> Tensor:
    import torch

    mat2 = mat2.mT if stored_transposed else mat2
    if ends is None:
        return input @ mat2
    groups = [slice(start, end) for start, end in pairwise((0, *ends))]
    if mat2.dim() == 3:
        return torch.cat([input[group] @ matrix for group, matrix in zip(groups, mat2.unbind(), strict=True)])
    if input.dim() == 3:
        return torch.cat([matrix @ mat2[:, group] for group, matrix in zip(groups, input.unbind(), strict=True)], 1)
    return torch.stack([input[:, group] @ mat2[group] for group in groups])


@contextmanager
def grouped_mm_present(device: object) -> Iterator[None]:
    import torch.nn.functional as F

    if not hasattr(F, "grouped_mm"):
        raise Unsupported("this torch has no grouped_mm")
    with (
        refusing("grouped_mm takes only rows or columns that are dense and aligned to 16 bytes", STRIDE_REFUSALS),
        refusing("the compiler takes no grouped_mm in this dtype", COMPILER_REFUSALS),
        refusing("this device has no grouped_mm", ("is only supported on",)),
    ):
        yield


class GroupedMm(Probe):
    """A matrix product for each expert, over groups of tokens.

    The groups are uneven, and some are empty. An expert with no tokens must get a gradient of zeros, which a kernel
    that skips its group never writes.
    """

    name = "grouped_mm"
    # The first gets the most cases, and it is the only one that torch compiles on every device.
    dtypes = ("bfloat16", "float32", "float16")
    variants = (
        {"groups": "empty-ends", "tokens": 64, "stored_transposed": True},
        {"groups": "uneven", "stored_transposed": True},
        {"form": "2d-2d", "tokens": 48},
        {"form": "3d-2d", "tokens": 48},
        {"form": "3d-3d", "tokens": 8},
    )

    tokens: int = size(37, "Tokens in all groups together, or in each where both factors are 3-d.")
    experts: int = size(4, "Groups.", most=256)
    in_features: int = size(16, "Features in: a multiple of 8.", least=ALIGNMENT)
    out_features: int = size(24, "Features out: a multiple of 8.", least=ALIGNMENT)
    form: Literal["2d-3d", "2d-2d", "3d-2d", "3d-3d"] = Field(
        "2d-3d", description="The ranks of the factors. The groups divide the rows, the sum, the columns or nothing."
    )
    groups: Literal["gaps", "uneven", "empty-ends"] = Field(
        "gaps", description="Which groups are empty: some in the middle, none by design, or the first and others."
    )
    stored_transposed: bool = Field(False, description="Store the right factor as nn.Linear stores its weight.")

    @model_validator(mode="after")
    def _rows_are_aligned(self) -> GroupedMm:
        if self.in_features % ALIGNMENT or self.out_features % ALIGNMENT:
            raise ValueError(f"in_features and out_features must be multiples of {ALIGNMENT}")
        if self.form in ("2d-2d", "3d-2d") and self.tokens % ALIGNMENT:
            raise ValueError(f"the form {self.form} needs a multiple of {ALIGNMENT} tokens")
        return self

    def _ends(self) -> tuple[int, ...]:
        # Where their number is aligned, tokens can lie along the dense dimension, and then each group must be aligned.
        step = 1 if self.tokens % ALIGNMENT else ALIGNMENT
        *shares, total = accumulate(islice(cycle(SHARES[self.groups]), self.experts))
        return *(self.tokens // step * share // total * step for share in shares), self.tokens

    def workload(self) -> Workload:
        experts, tokens, inner, columns = self.experts, self.tokens, self.in_features, self.out_features
        left, right, results = {
            "2d-3d": ((tokens, inner), (experts, inner, columns), tokens * columns),
            "2d-2d": ((inner, tokens), (tokens, columns), experts * inner * columns),
            "3d-2d": ((experts, columns, inner), (inner, tokens), tokens * columns),
            "3d-3d": ((experts, tokens, inner), (experts, inner, columns), experts * tokens * columns),
        }[self.form]
        if self.stored_transposed:
            right = (*right[:-2], right[-1], right[-2])
        # Autocast does not cast for this op, so a float32 weight could not meet half-precision tokens.
        inputs = {"input": Input(left), "mat2": Input(right)}
        options = {"ends": None if self.form == "3d-3d" else self._ends(), "stored_transposed": self.stored_transposed}
        return Workload(grouped_mm, inputs, options, reference=formula, scratch=results, prepare=grouped_mm_present)
