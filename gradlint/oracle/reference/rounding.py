"""A rounded run: float64 arithmetic, with each kernel's results rounded at random to the dtype that they really have.

A kernel is one aten op, or the whole forward or backward of a custom Function. Inside a kernel, arithmetic is held to
float32 whatever it casts to, so the code under test cannot widen its own budget. How far such runs land from the exact
one shows how much roundoff a sound implementation may have. The method is known as Monte Carlo arithmetic.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

from gradlint.call.call import Call
from gradlint.call.precision import ROUNDOFFS
from gradlint.call.tensors import address, overlaps
from gradlint.device.arithmetic import flushes_subnormals, rounded_partial_sums
from gradlint.op_rules.arithmetic import (
    EXTREMES,
    FROM_ROUNDED_OUTPUT,
    LARGER_INTERMEDIATES,
    PRODUCTS,
    SAVED_DISTANCES,
    SEVERAL_KERNELS,
    is_pointwise,
    saves_statistics,
    summed_length,
)
from gradlint.oracle import constants
from gradlint.oracle.chunks import chunks
from gradlint.oracle.reference.float64 import Float64
from gradlint.oracle.reference.recording import Recording
from gradlint.torch_private import by_name, in_backward, op_name, written_arguments

_MANTISSA, _EXPONENT = 2**52 - 1, (2**11 - 1) << 52
# Multiplying by this odd number, modulo 2⁶⁴, spreads any set of mantissas evenly.
_SPREAD = 6364136223846793005


def _floats(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            if value.layout == torch.strided and (value.is_floating_point() or value.is_complex()):
                yield value
        elif isinstance(value, list | tuple):
            yield from _floats(value)


def _half_ulp(values: Tensor, unit: float) -> Tensor:
    return (values.view(torch.int64) & _EXPONENT).view(torch.float64).mul_(unit)


def _shortened(value: Any, unit: float, *, truncates: bool, flushes: bool) -> Any:
    """Cuts a product's float64 operand to the digits of this unit roundoff, and may flush float16's subnormals."""
    if not (isinstance(value, Tensor) and value.dtype == torch.float64 and value.layout == torch.strided):
        return value
    mantissas, exponents = torch.frexp(_flushed(value) if flushes else value)
    digits = (mantissas / unit).trunc_() if truncates else (mantissas / unit).round_()
    return digits.mul_(unit).mul_(exponents.double().exp2_())


def _flushed(tensor: Tensor) -> Tensor:
    return tensor.masked_fill(tensor.abs() < torch.finfo(torch.float16).tiny, 0.0)


def _parts(tensor: Tensor) -> Iterable[Tensor]:
    """Returns views that together are the tensor, and are small enough for cheap temporaries."""
    return (part for (part,) in chunks(tensor)) if tensor.is_contiguous() else [tensor]


class Rounded(Float64):
    """The `index`th rounded run. It tracks the real dtype of each storage: a cast's, or else the coarsest operand's."""

    rounds = True

    def __init__(self, call: Call, dtype: torch.dtype, recording: Recording | None, near: float, index: int) -> None:
        super().__init__(call, dtype, recording, near)
        # Rounding at random has no bias, so the first run rounds to the nearest value, as a sum that stalls does.
        self._to_nearest = index == 0
        # A device that shortens operands may drop their low bits, which shrinks every product. One run does the same.
        self._truncates = index == 1
        # The others shift each value's noise by equal steps, so that together they push it both ways.
        self._shift = (2 * index - 1) % (2 * constants.ROUNDED_RUNS - 2) * 2**63 // (constants.ROUNDED_RUNS - 1) - 2**63
        # An 8-bit kernel scales its operands, which moves the grid that they are rounded to. So each run has its own.
        # The further runs have grids between those of the first.
        rounds, place = divmod(index, constants.ROUNDED_RUNS)
        self._grid = 2 ** (place / constants.ROUNDED_RUNS + rounds / (constants.ROUNDED_RUNS + constants.FURTHER_RUNS))
        self._dtypes: dict[int, torch.dtype | None] = {}
        # The storages that a custom Function wrote, which are rounded once they leave it.
        self._unrounded: set[int] = set()
        # The dtype that the present op gave its result by default, if it is a factory.
        self._made: torch.dtype | None = None

    def _noise(self, values: Tensor) -> Tensor:
        """Returns numbers from -1 to 1 that are a function of the values, so that what was tied stays tied."""
        return (values.view(torch.int64) & _MANTISSA).mul_(_SPREAD).add_(self._shift).double().mul_(2.0**-63)

    def admit(self, tensor: Tensor, dtype: torch.dtype, *, is_constant: bool = False) -> Tensor:
        """Notes the real dtype of an input, and shakes it in place, as float32 arithmetic on it might.

        A label of 1 is meant exactly, and so is a constant that is short in binary, such as the corner of a box.
        """
        self._dtypes[address(tensor)] = dtype
        if dtype == torch.float64 or self._to_nearest:
            return tensor
        for part in _parts(tensor):
            is_exact = part.half() == part if is_constant else part.abs() == 1
            shaken = (part * (1 + constants.FLOAT32_NOISE * self._noise(part))).float()
            part.copy_(part.where(is_exact | ~shaken.isfinite(), shaken))
        return tensor

    def _in_format(self, value: Any, name: str) -> Any:
        """Rounds an operand to the digits of a format that the user declares."""
        if not (isinstance(value, Tensor) and value.dtype == torch.float64 and value.layout == torch.strided):
            return value
        truncates = self._truncates and name == "tf32"
        return _shortened(value * self._grid, ROUNDOFFS[name], truncates=truncates, flushes=False) / self._grid

    def store_as(self, tensor: Tensor, name: str) -> None:
        """Rounds an input or a grad_output in place to a declared format. Only products work in TF32."""
        if name != "tf32":
            tensor.copy_(self._in_format(tensor, name))

    def widen_outsider(self, tensor: Tensor) -> Tensor:
        wide, self._made = super().widen_outsider(tensor), tensor.dtype.to_real()
        is_plain = wide.dtype == torch.float64 and wide.layout == torch.strided and not overlaps(wide)
        return self.admit(wide, tensor.dtype, is_constant=True) if is_plain and not wide.is_meta else wide

    def dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        name, in_function = op_name(op), self.in_custom_function()
        if name in SEVERAL_KERNELS:
            with self:
                if (result := SEVERAL_KERNELS[name](by_name(op, args, kwargs))) is not None:
                    return result
        originals = list(_floats((*args, *kwargs.values())))
        for tensor in originals:
            if address(tensor) in self._unrounded and (tensor.grad_fn is not None or not in_function):
                self._unrounded.remove(address(tensor))
                self._round(tensor.data, self._dtypes[address(tensor)], 1)  # autograd may have saved it
        dtype = self._real_dtype(originals, kwargs.get("dtype"), in_function)

        args, kwargs = self.promote(args), self.promote(kwargs)
        given = by_name(op, args, kwargs)
        if name in PRODUCTS:
            args, dtype = self._operands(name, args, dtype), self.autocast or dtype
        elif is_pointwise(op) and dtype not in (None, torch.float64):
            args = tuple(float(numpy.float32(v)) if type(v) is float and 1e-38 < abs(v) < 1e38 else v for v in args)
        elif name in SAVED_DISTANCES and given["p"] == torch.inf:
            args = (*args[:-1], SAVED_DISTANCES[name](given))
        self._made = None
        result = self.compute(op, args, kwargs)
        dtype = dtype or self._made
        if torch.Tag.inplace_view in op.tags:
            return result

        read = set(map(address, _floats(given.values())))
        fresh = [tensor for tensor in _floats([result]) if address(tensor) not in read]
        if name in LARGER_INTERMEDIATES and dtype != torch.float64 and fresh and fresh[0].numel():
            for tensor, size in zip(fresh, LARGER_INTERMEDIATES[name](given, fresh), strict=False):
                # Part of this error is common to all elements, as that of a rounded mean is, and so adds up in a sum.
                noise = self._noise(tensor).add_(self._shift * 2.0**-63)
                tensor.addcmul_(size.nan_to_num(0.0, 0.0, 0.0), noise, value=2 * constants.FLOAT32_ROUNDOFF)
        if name in FROM_ROUNDED_OUTPUT and dtype in constants.HALF and fresh and fresh[0].numel():
            size = FROM_ROUNDED_OUTPUT[name](given).nan_to_num(0.0, 0.0, 0.0)
            fresh[0].addcmul_(size, self._noise(size).sign(), value=constants.roundoff(dtype))
        if name in PRODUCTS:
            for tensor in fresh:
                self._spoil_product(name, tensor, dtype, summed_length(op, given, tensor))
        statistics = set(map(address, fresh[1:])) if isinstance(result, tuple) and saves_statistics(op) else set()
        for at in map(address, fresh):
            self._dtypes[at] = torch.float32 if at in statistics and dtype in constants.HALF else dtype
        for tensor in (*fresh, *_floats(given.get(argument) for argument in written_arguments(op))):
            own = self._dtypes[address(tensor)] = self._dtypes.get(address(tensor)) or dtype
            if in_function and own in constants.HALF:
                self._unrounded.add(address(tensor))
                own = torch.float32
            else:
                self._unrounded.discard(address(tensor))
            if name not in EXTREMES:
                self._round(tensor, own, 1 if address(tensor) in statistics else summed_length(op, given, tensor))
        return result

    def _operands(self, name: str, args: Any, dtype: torch.dtype | None) -> Any:
        """Returns the arguments of a product as autocast and the device hand them to its multipliers."""
        if precision := self.call.precision:
            declared = precision.backward if in_backward() else precision.forward
            args = tuple(self._in_format(value, declared) for value in args)
        unit, flushes = self.operand_unit(name, dtype), self._flushes(name, self.autocast or dtype)
        if not (unit or flushes):
            return args
        truncates = self._truncates and bool(self.device_unit(name, dtype))
        unit = unit or constants.roundoff(torch.float16)
        return tuple(_shortened(value, unit, truncates=truncates, flushes=flushes) for value in args)

    def _flushes(self, name: str, dtype: torch.dtype | None) -> bool:
        return flushes_subnormals(self.call.device, self.kind_of_product(name), dtype, in_backward())

    def _spoil_product(self, name: str, result: Tensor, dtype: torch.dtype | None, terms: int) -> None:
        """Gives the result of a product the errors that its device declares, beyond one rounding."""
        device = self.call.device
        if self._flushes(name, dtype):
            result.copy_(_flushed(result))
        results = round(result.numel() / self.call.result_share)
        count = rounded_partial_sums(device, dtype, terms, results) if PRODUCTS[name] == "matmul" else 0
        if count and dtype:
            result.addcmul_(result, self._noise(result), value=constants.roundoff(dtype) * count**0.5 / 2)

    def _real_dtype(self, operands: list[Tensor], asked: torch.dtype | None, in_function: bool) -> torch.dtype | None:
        """Returns the dtype that an op's result has in the real run, or None where nothing shows it."""
        # Autograd is on in a backward pass only while a checkpoint repeats its forward.
        may_cast = not in_function and (torch.is_grad_enabled() or not in_backward())
        if may_cast and asked in (torch.float32, *constants.HALF):
            return asked
        own = (tensor.dtype.to_real() for tensor in operands)
        known = [self._dtypes.get(address(t)) if d == torch.float64 else d for t, d in zip(operands, own, strict=True)]
        return max(filter(None, known), key=constants.roundoff, default=None)

    def _round(self, tensor: Tensor, dtype: torch.dtype | None, terms: int) -> None:
        if dtype in (None, torch.float64) or not (tensor.numel() and address(tensor)) or overlaps(tensor):
            return
        assert dtype is not None
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
        share = max(constants.FLOAT32_NOISE, constants.drift(terms))
        for part in _parts(tensor):
            if self._to_nearest:
                rounded = part.to(dtype)
            else:
                reach = torch.maximum(_half_ulp(part, constants.roundoff(dtype)), part.abs().mul_(share))
                rounded = part.addcmul(reach.copysign_(part), self._noise(part)).to(dtype)
            # These runs are about digits and not range, so a value that would overflow, such as a mask, stays as it is.
            part.copy_(part.where(~rounded.isfinite(), rounded))
