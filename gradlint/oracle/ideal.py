"""The ideal run: float64 arithmetic, with each op's result rounded once to the dtype that it has in the real run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradlint.oracle import limits
from gradlint.oracle.absorption import absorbed
from gradlint.oracle.float64 import Float64, in_custom_backward
from gradlint.oracle.noise import Noise
from gradlint.oracle.randomness import by_name
from gradlint.oracle.run import overlaps
from gradlint.torch_private import current_node, op_name, written_arguments

_PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "addbmm", "baddbmm", "addmv", "_addmm_activation", "_trilinear"}
_PRODUCTS |= {"deform_conv2d", "_deform_conv2d_backward"}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_NORM = re.compile(r"(batch|layer|group)_norm(?!.*backward)")
_SUMS = {"add", "add_", "sub", "sub_"}


@cache
def product_kind(name: str) -> str | None:
    """Which of the ops that autocast and TF32 narrow this is, if any."""
    return "conv" if name.startswith("convolution") else "matmul" if name in _PRODUCTS else None


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """None outside an autocast region."""
    active = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if active else None


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            if value.layout == torch.strided and (value.is_floating_point() or value.is_complex()):
                yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # autograd's zero tensors have no memory
        return 0


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor) if tensor.is_complex() else tensor


def _in_custom_function() -> bool:
    return not torch.is_grad_enabled() if current_node() is None else in_custom_backward()


class Ideal(Float64):
    """Tracks the real dtype of each block of memory: that of a cast or factory, else the coarsest operand's."""

    def __init__(
        self, dtype: torch.dtype, tape: list[Tensor] | None, tf32: Mapping[str, bool], noise: Noise | None = None
    ) -> None:
        super().__init__(dtype, tape)
        self.tf32, self.noise = dict(tf32), noise
        self.dtypes: dict[int, torch.dtype | None] = {}
        self.sums: set[int] = set()
        self.autocast: torch.dtype | None = None
        self.absorbs = False
        # The coarsest unit roundoff that autocast or TF32 brought in.
        self.narrowed = 0.0

    def admit(self, tensor: Tensor, dtype: torch.dtype) -> None:
        self.dtypes[_address(tensor)] = dtype

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op_name(op), kwargs or {}
        operands = {_address(t): t.dtype.to_real() for t in _tensors((*args, *kwargs.values()))}
        known = [self.dtypes.get(at) if own == torch.float64 else own for at, own in operands.items()]
        dtype = max(filter(None, known), key=limits.roundoff, default=None)
        asked = kwargs.get("dtype")
        if asked is not None and (asked.is_floating_point or asked.is_complex) and asked.to_real() != torch.float64:
            dtype = asked.to_real()

        args, kwargs = self.promote(args), self.promote_keywords(kwargs)
        if kind := product_kind(name):
            dtype, args = self._narrow(kind, dtype, args)
        raw = self.compute(op, args, kwargs)
        result = self.promote_result(raw)
        if result is not raw:
            dtype = raw.dtype.to_real()

        # A custom Function is one kernel, and a kernel keeps a running sum in float32.
        running = name in _SUMS and not self.sums.isdisjoint(operands) and _in_custom_function()
        given = by_name(op, args, kwargs)
        written = list(_tensors(given.get(argument) for argument in written_arguments(op)))
        if torch.Tag.inplace_view in op.tags:
            return result
        fresh = [tensor for tensor in _tensors([result]) if _address(tensor) not in operands]
        if self.absorbs and dtype not in (None, torch.float64) and (lost := absorbed(name, given, result)) is not None:
            result.sub_(
                result.clamp(-lost, lost) if self.noise is None else 2 * lost * self.noise.of(result + torch.pi)
            )
        # What a forward op returns after its first result is a saved statistic.
        saves = isinstance(result, tuple) and "backward" not in name and dtype is not None
        results = [(t, torch.float32 if saves and index else dtype) for index, t in enumerate(fresh)]
        for tensor, own in (*results, *((t, self.dtypes.get(_address(t)) or dtype) for t in written)):
            at = _address(tensor)
            self.dtypes[at] = own
            (self.sums.add if name in _SUMS else self.sums.discard)(at)
            if own is not None and own != torch.float64 and at and "empty" not in name:
                self._round(_real(tensor), torch.float32 if running else own, name)
        if self.noise is not None and _NORM.search(name) and len(fresh) >= 3:
            self.noise.shake_centring(*fresh[:3])
        return result

    def _narrow(self, kind: str, dtype: torch.dtype | None, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        if self.autocast is not None:
            dtype, unit = self.autocast, limits.roundoff(self.autocast)
        elif dtype == torch.float32 and self.tf32.get(kind):
            unit = limits.TF32_ROUNDOFF
        else:
            return dtype, args
        self.narrowed = max(self.narrowed, unit)

        def shortened(value: Any) -> Any:
            if not (isinstance(value, Tensor) and value.dtype == torch.float64):
                return value
            mantissas, exponents = torch.frexp(value)
            return (mantissas / unit).round_().mul_(unit).mul_(exponents.double().exp2_())

        return dtype, tuple(map(shortened, args))

    def _round(self, tensor: Tensor, dtype: torch.dtype, name: str) -> None:
        if not tensor.numel() or overlaps(tensor):
            return
        rounded = tensor.to(dtype)
        if self.noise is None:
            tensor.copy_(rounded)
            return
        unit, size = limits.roundoff(dtype), tensor.abs()
        # A value that the op only passed on stays as it is, since a backward may look for it by equality.
        exact = rounded == tensor if unit < limits.SUM_NOISE else (rounded - tensor).abs_() <= limits.SUM_NOISE * size
        if product_kind(name):
            share = max(unit, limits.ROUGH_NOISE) if self.noise.rough else limits.SUM_NOISE
        else:
            # Resampling kernels compute coordinates in float32, which is off by a rounding of the largest one.
            share = 2.0**-24 * max(tensor.shape[2:], default=0) if "upsample" in name else 0.0
        rms = float(torch.linalg.vector_norm(size.nan_to_num_(0.0, 0.0))) / size.numel() ** 0.5
        reach = size.mul_(max(unit, limits.SUM_NOISE)).add_(share * rms)
        tensor.copy_(tensor.where(exact, tensor.addcmul(reach, self.noise.of(tensor)).to(dtype)))


class AutocastWatcher(TorchFunctionMode):
    """Tells an ideal run when the function is inside an autocast region, which float64 tensors never feel.

    `always` stands for autocast throughout, where the real run is known to narrow and this function is not it.
    """

    def __init__(self, ideal: Ideal, device_type: str, always: torch.dtype | None) -> None:
        super().__init__()
        self.ideal, self.always = ideal, always
        self.device_type = device_type
        self.seen: torch.dtype | None = None

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ideal.autocast = autocast_dtype(self.device_type) or autocast_dtype("cpu") or self.always
        self.seen = self.ideal.autocast or self.seen
        if fn in _RECURRENT:  # one cuDNN kernel with a flag of its own, and matrix products on the host
            self.ideal.tf32["matmul"] |= self.ideal.tf32["rnn"]
        return fn(*args, **(kwargs or {}))

    def __exit__(self, *details: Any) -> None:
        self.ideal.autocast = self.seen  # the backward of a narrowed product is narrow too
        super().__exit__(*details)
