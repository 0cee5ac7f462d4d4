"""PyTorch's own OpInfo and ModuleInfo samples, each as a function of the tensors that are differentiated."""

import itertools
import zlib
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from gradlint.call.replay import named_tensors

# Importing torch's tests freezes the backend flags for the whole process. Leaving this block undoes that.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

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


def name_of(info):
    return f"{info.name}.{getattr(info, 'variant_test_name', '')}".rstrip(".")


def members(set_name):
    if set_name == "modules":
        return {name_of(info): info for info in module_db}
    return {name_of(op): op for op in op_db if op.supports_autograd and half_of(op) == set_name}


def _values(sparse):
    return (sparse.detach().coalesce() if sparse.is_sparse else sparse.detach()).values().clone()


def _sparse_like(sparse, values):
    if sparse.is_sparse:
        return torch.sparse_coo_tensor(sparse.detach().coalesce().indices(), values, sparse.shape)
    return torch.sparse_csr_tensor(sparse.crow_indices(), sparse.col_indices(), values, sparse.shape)


def _as_function(call, arguments):
    """Returns `call(*arguments)` as a function of the tensors among them that require a gradient, and those tensors."""
    trained = {id(t): t for t in tree_leaves(arguments) if isinstance(t, torch.Tensor) and t.requires_grad}
    # `check` takes no sparse input, so its values are passed and it is rebuilt from them, as the manual says to do.
    originals = [t if t.layout == torch.strided else _values(t).requires_grad_() for t in trained.values()]

    def fn(*tensors):
        given = dict(zip(trained, tensors, strict=True))

        def placed(tensor):
            if id(tensor) in given:
                return given[id(tensor)] if tensor.layout == torch.strided else _sparse_like(tensor, given[id(tensor)])
            promoted = tensors[0].dtype != originals[0].dtype and tensor.is_floating_point()
            return tensor.to(tensors[0].dtype if promoted else tensor.dtype, copy=True)

        return tuple(named_tensors(call(*tree_map_only(torch.Tensor, placed, arguments))).values())

    return fn, originals


def _of_op(op, dtype):
    if dtype not in op.supported_backward_dtypes("cpu"):
        return
    for sample in op.sample_inputs("cpu", dtype, requires_grad=True):

        def call(first, args, kwargs, sample=sample):
            # The suite's wrappers also make matrices symmetric, which gradlint must do without. A masked op needs its
            # own, which leaves out the elements that the op does not define.
            wrapper = op.gradcheck_wrapper if op.name.startswith("masked.") else lambda fn, *a, **k: fn(*a, **k)
            return sample.output_process_fn_grad(wrapper(op.get_op(), first, *args, **kwargs))

        yield _as_function(call, (sample.input, sample.args, sample.kwargs))


def _of_module(info, dtype):
    for training in (True, False) if info.train_and_eval_differ else (True,):
        for sample in info.module_inputs_func(info, "cpu", dtype, requires_grad=True, training=training):
            made, given = sample.constructor_input, sample.forward_input
            module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
            if info.is_lazy:
                with torch.no_grad():
                    module(*given.args, **given.kwargs)

            def call(args, kwargs, state, module=module):
                return torch.func.functional_call(module, state, args, kwargs)

            state = dict(module.named_parameters()) | dict(module.named_buffers())
            yield _as_function(call, (given.args, given.kwargs, state))


def samples(set_name, name, most):
    """Yields up to `most` samples of one op or module in each dtype."""
    make = _of_module if set_name == "modules" else _of_op
    for dtype in DTYPES:
        torch.manual_seed(0)
        try:
            found = list(itertools.islice(make(members(set_name)[name], dtype), most))
        except RuntimeError:  # the suite cannot make this module's samples in this dtype
            continue
        for number, (fn, tensors) in enumerate(found):
            if any(tensor.numel() for tensor in tensors):
                yield Sample(name, dtype, number, fn, tensors)
