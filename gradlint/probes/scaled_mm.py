"""The three products of a linear layer that trains in fp8."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, model_validator

from gradlint.probes import Input, Probe, Workload, size
from gradlint.probes.availability import refusing

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from gradlint.call.draws import Shape

# The kernels need the summed dimension and the columns to be multiples of this.
ALIGNMENT = 16
# An fp8 tensor core keeps about 14 bits of a running sum, and with fast_accum never moves it to float32.
LONGEST_FAST_SUM = 256
DEVICE_REFUSALS = ("Could not run 'aten::_scaled_mm", "is only supported on", "does not have support for that dtype")
OPTION_REFUSALS = (
    "only supports per-tensor scaling",
    "must be float scalar",
    "Rowwise scaling is not currently supported",
    "output types are supported for row-wise scaling",
    "Bias is not supported when",
    "CUBLAS_STATUS_NOT_SUPPORTED",
)


def eighths(shape: Shape, generator: Generator, most: int) -> Tensor:
    """Draws multiples of 1/8, up to `most` of them. e4m3 holds 15 exactly, and e5m2 holds 7."""
    import torch

    return torch.randint(-most, most + 1, shape, generator=generator) / 8


def quantized(rows: Tensor, kind: str, exponent: int, by_row: bool) -> tuple[Tensor, Tensor]:
    """Returns the rows in fp8, and their scale. Scales are powers of two, so the cast loses nothing."""
    import torch

    # An MI300 has only the variants with no negative zero.
    if torch.version.hip and rows.is_cuda and "gfx94" in torch.cuda.get_device_properties(rows.device).gcnArchName:
        kind = kind.removesuffix("fn") + "fnuz"
    scale = torch.tensor(2.0**exponent, device=rows.device)
    if by_row:
        scale = scale / torch.tensor([1.0, 2.0, 4.0], device=rows.device).repeat(len(rows))[: len(rows), None]
    return (rows / scale).to(getattr(torch, f"float8_{kind}")).contiguous(), scale


def product(left: Tensor, right: Tensor, kind: str, by_row: bool, bias: Tensor | None = None, **options: Any) -> Tensor:
    """Returns `left @ right.mT`, with `left` in the fp8 format `kind` and `right` in e4m3."""
    import torch
    import torch.nn.functional as F

    inner, columns = -left.shape[1] % ALIGNMENT, -len(right) % ALIGNMENT
    a, scale_a = quantized(F.pad(left, (0, inner)), kind, -3, by_row)
    b, scale_b = quantized(F.pad(right, (0, inner, 0, columns)), "e4m3fn", -1, by_row)
    if bias is not None:
        options["bias"] = F.pad(bias, (0, columns)).clone()
    scales = {"scale_a": scale_a, "scale_b": scale_b.view(1, -1) if by_row else scale_b}
    result = torch.ops.aten._scaled_mm(a, b.mT, **scales, out_dtype=left.dtype, **options)
    # Older releases return the largest magnitude too.
    return (result[0] if isinstance(result, tuple) else result)[:, : len(right)]


def fp8_linear(
    input: Tensor, weight: Tensor, grad_output: Tensor, bias: Tensor | None = None, **options: Any
) -> dict[str, Tensor]:
    kind, by_row = options["grad_format"], options["scaling"] == "row"
    return {
        "output": product(input, weight, "e4m3fn", by_row, bias, use_fast_accum=options["fast_accum"]),
        "input": product(grad_output, weight.mT, kind, by_row),
        "weight": product(grad_output.mT, input.mT, kind, by_row),
    }


def formula(
    input: Tensor, weight: Tensor, grad_output: Tensor, bias: Tensor | None = None, **options: Any
) -> dict[str, Tensor]:
    output = input @ weight.mT
    gradients = {"input": grad_output @ weight, "weight": grad_output.mT @ input}
    return {"output": output if bias is None else output + bias, **gradients}


@contextmanager
def scaled_mm_present(device: object) -> Iterator[None]:
    with (
        refusing(f"this torch has no scaled_mm on {device}", DEVICE_REFUSALS),
        refusing(f"this torch has no scaled_mm for these scales and dtypes on {device}", OPTION_REFUSALS),
    ):
        yield


class ScaledMm(Probe):
    """The forward and backward products of an fp8 linear layer.

    scaled_mm has no backward of its own. A layer calls it twice more, with grad_output in fp8, and so does this probe.
    The values are exact in fp8, so quantising loses nothing, and any error is the kernel's.
    """

    name = "scaled_mm"
    variants = (
        {"scaling": "row", "grad_format": "e4m3fn"},
        {"fast_accum": True},
        {"bias": True, "dtype": "bfloat16"},
    )

    rows: int = size(32, "Rows of the input.")
    in_features: int = size(48, "Features in. Zeros pad each dimension to the multiple of 16 that a kernel needs.")
    out_features: int = size(16, "Features out.")
    scaling: Literal["tensor", "row"] = Field("tensor", description="One scale for each tensor, or for each row.")
    grad_format: Literal["e5m2", "e4m3fn"] = Field("e5m2", description="The fp8 format of grad_output.")
    fast_accum: bool = Field(False, description="Let the forward keep its sums in the tensor cores.")
    bias: bool = Field(False, description="Add a bias inside the forward kernel.")

    @model_validator(mode="after")
    def _fast_sums_are_exact(self) -> ScaledMm:
        if self.fast_accum and self.in_features > LONGEST_FAST_SUM:
            raise ValueError(f"fast_accum loses digits by design past {LONGEST_FAST_SUM} in_features")
        return self

    def workload(self) -> Workload:
        e4m3, e5m2 = partial(eighths, most=15), partial(eighths, most=7)
        inputs = {
            "input": Input((self.rows, self.in_features), e4m3, grad=False),
            "weight": Input((self.out_features, self.in_features), e4m3, grad=False),
            "grad_output": Input((self.rows, self.out_features), e5m2, grad=False),
        }
        if self.bias:
            inputs["bias"] = Input((self.out_features,), e4m3, grad=False)
        return Workload(
            fp8_linear,
            inputs,
            self.model_dump(include={"scaling", "grad_format", "fast_accum"}),
            reference=formula,
            outputs=("output",),
            # The padded copies are far larger than the inputs where one dimension is long and the others are short.
            scratch=2 * ALIGNMENT * max(self.rows, self.in_features, self.out_features),
            prepare=scaled_mm_present,
        )
