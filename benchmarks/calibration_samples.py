"""The two halves of OpInfo and all of ModuleInfo, each sample as a function of the tensors that are differentiated."""

import itertools
import zlib
from dataclasses import dataclass

import torch

from gradlint.call.replay import named_tensors
from gradlint.probes.opinfo import samples as opinfo
from gradlint.torch_private import import_from_torch_tests

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
SETS = ("tuning", "held-out", "modules")


@dataclass(frozen=True)
class Sample:
    name: str
    dtype: torch.dtype
    number: int
    # `fn(*tensors)` returns a tuple of floating-point tensors, in whichever dtype the tensors have.
    fn: object
    tensors: list


def half_of(op):
    """All variants of an op fall in the same half, by a hash of its name."""
    return SETS[zlib.crc32(op.name.encode()) % 2]


def members(set_name):
    if set_name == "modules":
        return {info.name: info for info in import_from_torch_tests("common_modules").module_db}
    return {name: op for name, op in opinfo.differentiable_ops().items() if half_of(op) == set_name}


def _as_function(sample):
    """Returns the sample as a function of the tensors that require a gradient, and those tensors."""
    trained = list(sample.trained.values())

    def fn(*tensors):
        def constant(tensor):
            promoted = tensors[0].dtype != trained[0].dtype and tensor.is_floating_point()
            return tensor.to(tensors[0].dtype if promoted else tensor.dtype, copy=True)

        constants = {name: constant(tensor) for name, tensor in sample.tensors.items() if not tensor.requires_grad}
        return tuple(named_tensors(sample.run(**constants, **dict(zip(sample.trained, tensors, strict=True)))).values())

    return fn, trained


def _of_op(op, dtype):
    return opinfo.samples_of(op, dtype, 0) if dtype in op.supported_backward_dtypes("cpu") else ()


def _with_state(module, args, kwargs):
    return torch.func.functional_call(module, args[2], args[0], args[1])


def _of_module(info, dtype):
    for training in (True, False) if info.train_and_eval_differ else (True,):
        for sample in info.module_inputs_func(info, "cpu", dtype, requires_grad=True, training=training):
            made, given = sample.constructor_input, sample.forward_input
            module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
            if info.is_lazy:
                with torch.no_grad():
                    module(*given.args, **given.kwargs)
            state = dict(module.named_parameters()) | dict(module.named_buffers())
            yield opinfo.Sample.of(module, _with_state, (given.args, given.kwargs, state), {})


def samples(set_name, name, most):
    """Yields up to `most` samples of one op or module in each dtype."""
    make = _of_module if set_name == "modules" else _of_op
    for dtype in DTYPES:
        torch.manual_seed(0)
        try:
            found = list(itertools.islice(make(members(set_name)[name], dtype), most))
        except RuntimeError:  # the suite cannot make this module's samples in this dtype
            continue
        for number, sample in enumerate(found):
            if any(tensor.numel() for tensor in sample.trained.values()):
                yield Sample(name, dtype, number, *_as_function(sample))
