"""Reads PyTorch's OpInfo database, and turns each of its samples into a function of named tensors."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy
import torch
from torch import Tensor

from gradlint.call.arguments import Slot, split
from gradlint.call.replay import Named
from gradlint.errors import InputError, first_line
from gradlint.op_rules.opinfo import needs_wrapper
from gradlint.torch_private import import_from_torch_tests, tree_map, tree_map_only

# OpInfo's own seed, so that gradlint's seed 0 gives the values that `op.sample_inputs` does.
_FIRST_SEED = 1234


def full_name(name: str, variant: str) -> str:
    return f"{name}.{variant}" if variant else name


@cache
def differentiable_ops() -> dict[str, Any]:
    """Returns the entries that support autograd, by their full names. Raises InputError if they cannot be read."""
    try:
        database = import_from_torch_tests("common_methods_invocations").op_db
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package == "torch":
            raise InputError(f"this build of torch has no OpInfo database ({first_line(error)})") from error
        raise InputError(f"PyTorch's OpInfo database needs the package {package}: pip install {package}") from error
    except Exception as error:
        raise InputError(f"PyTorch's OpInfo database cannot be imported ({first_line(error)})") from error
    return {full_name(op.name, op.variant_test_name): op for op in database if op.supports_autograd}


@dataclass(frozen=True)
class Sample:
    """A call whose tensors can be replaced. `call(op, args, kwargs)` runs `op` on the filled-in template."""

    op: Callable[..., Any]
    call: Callable[..., Any]
    template: Any
    tensors: Named

    @classmethod
    def of(cls, op: Callable[..., Any], call: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Sample:
        labels = ["input", *(f"arg{index}" for index in range(1, len(args)))][: len(args)]
        arguments = tree_map_only(Tensor, _taken_apart, dict(zip(labels, args, strict=True)) | kwargs)
        slots, tensors = split(arguments)
        template = [slots[label] for label in labels], {key: slots[key] for key in kwargs}
        return cls(
            op, call, template, {name: t.detach().requires_grad_(t.requires_grad) for name, t in tensors.items()}
        )

    @property
    def trained(self) -> Named:
        return {name: tensor for name, tensor in self.tensors.items() if tensor.requires_grad}

    def run(self, /, **tensors: Tensor) -> Any:
        filled = tree_map(lambda leaf: tensors[leaf.name] if isinstance(leaf, Slot) else leaf, self.template)
        return self.call(self.op, *tree_map(_put_together, filled, is_leaf=_is_sparse))


def _taken_apart(tensor: Tensor) -> Any:
    """The oracle takes dense tensors, so a sparse one is passed as its indices and its values."""
    if tensor.layout == torch.strided:
        return tensor
    plain = tensor.detach()
    if tensor.is_sparse:
        plain = plain.coalesce()
        make: Any = torch.sparse_coo_tensor
        indices = [plain.indices()]
    else:
        make, indices = torch.sparse_csr_tensor, [plain.crow_indices(), plain.col_indices()]
    return [_Sparse(make, tuple(plain.shape)), *indices, plain.values().clone().requires_grad_(tensor.requires_grad)]


@dataclass(frozen=True)
class _Sparse:
    """Heads the list of a sparse tensor's parts."""

    make: Callable[..., Tensor]
    shape: tuple[int, ...]


def _is_sparse(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], _Sparse)


def _put_together(value: Any) -> Any:
    return value[0].make(*value[1:], value[0].shape) if _is_sparse(value) else value


def _call(wrapper: Any, process: Callable[[Any], Any], op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`process` leaves out what the op does not define, such as the sign of an eigenvector."""
    return process(wrapper(op, *args, **kwargs) if wrapper else op(*args, **kwargs))


def samples_of(op: Any, dtype: torch.dtype, seed: int) -> Iterator[Sample]:
    """Yields the op's samples in OpInfo's order. They are made on the host, so every device gets the same values."""
    wrapper = op.gradcheck_wrapper if needs_wrapper(op.name) else None
    made = None
    while True:
        # OpInfo seeds each sample afresh too. Some draw with Python's generator, or with NumPy's.
        random.seed(_FIRST_SEED + seed)
        numpy.random.seed((_FIRST_SEED + seed) % 2**32)
        torch.default_generator.manual_seed(_FIRST_SEED + seed)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            made = made or iter(op.sample_inputs_func(op, "cpu", dtype, True))
            if (sample := next(made, None)) is None:
                return
        call = partial(_call, wrapper, sample.output_process_fn_grad)
        yield Sample.of(op.get_op(), call, (sample.input, *sample.args), sample.kwargs)
