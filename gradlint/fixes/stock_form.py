"""Gives a cured op's results the dtypes and the memory order that torch's own kernel would have given them.

Those follow from promotion, autocast, the backend and the inputs' strides. So they are not worked out, but learned from
one forward call for each kind of argument.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradlint.call.rollback import WRITTEN_UNDECLARED
from gradlint.call.tensors import device_of, tensors_among
from gradlint.device.flags import autocast_dtype
from gradlint.device.generators import generators_preserved
from gradlint.op_rules.cures import Kernel
from gradlint.torch_private import Given, tree_map_only, written_arguments


class _Form(NamedTuple):
    dtype: torch.dtype
    # The dimensions, from the outermost in memory to the innermost.
    order: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> _Form:
        strides = tensor.stride() if tensor.layout == torch.strided else ()
        return cls(tensor.dtype, tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim])))

    def applied_to(self, tensor: Tensor) -> Tensor:
        if len(self.order) == tensor.dim() and not (ordered := tensor.permute(self.order)).is_contiguous():
            tensor = ordered.contiguous().permute([self.order.index(dim) for dim in range(tensor.dim())])
        return tensor.to(self.dtype)


_learned: dict[object, list[_Form]] = {}


def _stock_forms(op: Any, own_kernel: Kernel, given: Given) -> list[_Form]:
    tensors = tensors_among(given)
    device = device_of(tensors)
    options = tuple(value for value in given.values() if isinstance(value, bool | str | torch.dtype))
    # Beside a dimension of length 1, the strides leave the order open.
    kinds = tuple((_Form.of(tensor), tuple(bool(length == 1) for length in tensor.shape)) for tensor in tensors)
    key = op, device.type, autocast_dtype(device.type), options, kinds
    if key not in _learned:
        written = given.keys() & {*written_arguments(op), *WRITTEN_UNDECLARED}
        with torch.no_grad(), generators_preserved(device):
            copies = tree_map_only(Tensor, Tensor.clone, {name: given[name] for name in written})
            _learned[key] = [_Form.of(tensor) for tensor in tensors_among(own_kernel(given | copies))]
    return _learned[key]


def in_stock_form(op: Any, own_kernel: Kernel, cured_kernel: Kernel, given: Given) -> Any:
    forms = iter(_stock_forms(op, own_kernel, given))
    arguments = tensors_among(given)

    def conformed(tensor: Tensor) -> Tensor:
        form = next(forms)
        # An op that works in place returns its own argument.
        return tensor if any(tensor is argument for argument in arguments) else form.applied_to(tensor)

    return tree_map_only(Tensor, conformed, cured_kernel(given))
