"""Wraps the private parts of torch's Python API that gradlint uses. tests/test_torch_private.py tests each wrapper.

Aten ops whose names start with an underscore are not here: the rules and the fixes name them where they use them.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only, tree_map_with_path

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_map", "tree_map_only", "tree_map_with_path"]


def current_node() -> Any:
    """Returns the autograd node whose backward is running on this thread, or None."""
    return torch._C._current_autograd_node()


@cache
def op_name(op: Any) -> str:
    """Returns `add_` for `aten.add_.Tensor`."""
    return str(op._schema.name.partition("::")[2])


@cache
def argument_names(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


@cache
def written_arguments(op: Any) -> tuple[str, ...]:
    """Returns the names of the arguments that an aten op's schema says it changes."""
    return tuple(a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write)


def tensor_slots(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the dicts that hold a module's own parameters and buffers. Any tensor can be put in them."""
    return module._parameters, module._buffers


def uncompiled(fn: Any) -> Any:
    """Returns what `torch.compile` was given to make `fn`, or `fn` itself."""
    if isinstance(fn, torch.nn.Module):
        return getattr(fn, "_orig_mod", fn)
    return getattr(fn, "_torchdynamo_orig_callable", fn)


def eagerly() -> AbstractContextManager[Any]:
    """Inside this block, compiled functions run as they were written, and are still compiled afterwards."""
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and the import takes most of a second
        return nullcontext()
    if hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    from unittest.mock import patch

    frames = import_module("torch._dynamo.eval_frame")
    switch = "_maybe_set_eval_frame" if hasattr(frames, "_maybe_set_eval_frame") else "set_eval_frame"
    return patch.object(frames, switch, lambda callback: None)


def hidden_from_compiler(fn: Any) -> Any:
    """Does what `torch.compiler.disable` does, but imports the compiler only when `fn` is first called."""
    return torch._disable_dynamo(lambda *args, **kwargs: fn(*args, **kwargs))


class EagerDispatchMode(TorchDispatchMode):
    """Use this inside `eagerly()`. Any other mode imports the compiler, in order to hide its own calls from it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def run_in_mode(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs an op from inside a dispatch mode.

    Forward mode stands a tensor with no memory in for a missing tangent. A mode turns off the kernels that know of such
    tensors, and `mul` by a number would then read a null pointer.
    """
    if not (args and isinstance(args[0], torch.Tensor) and args[0]._is_zerotensor()):
        return op(*args, **kwargs)
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ZeroTensor, False):
        return op(*args, **kwargs)


def reset_compiler() -> None:
    torch._dynamo.reset()


BatchNormBase = torch.nn.modules.batchnorm._BatchNorm


def unregister(library: torch.library.Library) -> None:
    """Undoes all of a library's registrations now, and not when it is collected."""
    library._destroy()


def clear_dispatch_cache(op: Any) -> None:
    """Makes the Python dispatcher, which the compiler traces with, forget which kernels it chose for an overload."""
    op._dispatch_cache.clear()


def _has_kernel(op: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


@cache
def _own_autograd_key(op: Any) -> Any:
    """Returns the dispatch key of the op's derivative formula, or else of its composition from other ops, or None."""
    keys = (key for key in ("Autograd", "CompositeImplicitAutograd") if _has_kernel(op, key))
    return next((getattr(torch._C.DispatchKey, key) for key in keys), None)


def torchs_autograd_kernel(op: Any, *arguments: Any, **keywords: Any) -> Any:
    """Calls an op's own autograd kernel, from a kernel that overrides it for one backend."""
    return op._op_dk(_own_autograd_key(op), *arguments, **keywords)


def differentiable_overloads(namespace: str, name: str) -> list[Any]:
    """Returns the overloads of an op that autograd handles and that take no `out` tensor."""
    packet = getattr(getattr(torch.ops, namespace, None), name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return [op for op in overloads if _own_autograd_key(op) and not any(a.is_out for a in op._schema.arguments)]


def autograd_key(device_type: str) -> str:
    """Returns the dispatch key of a device's autograd kernels. Raises RuntimeError for an unknown device."""
    return f"Autograd{torch._C._dispatch_key_for_device(device_type)}"


def decomposition_of(op: Any) -> Any:
    """Returns the formula in simpler ops that torch's compiler has for an overload, or None."""
    return import_module("torch._decomp").decomposition_table.get(op)


def is_plain_forward_mode() -> bool:
    """Returns whether the innermost transform, if any, is the only `jvp`, and all others are `vmap`."""
    *outer, inner = [each.key().name for each in torch._C._functorch.get_interpreter_stack() or ()] or ["Jvp"]
    return inner == "Jvp" and set(outer) <= {"Vmap"}


def tangent_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns a tensor's tangent, even in the forward of a custom Function, where forward mode is off."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return None
    with torch.autograd.forward_ad._set_fwd_grad_enabled(True), torch.no_grad():
        return torch.autograd.forward_ad.unpack_dual(tensor).tangent


def unwrapped(tensor: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """Returns the plain tensor inside torch.func's wrappers, and the batch dimension of each, outermost first."""
    functorch, dims = torch._C._functorch, []
    while functorch.is_functorch_wrapped_tensor(tensor):
        if functorch.is_batchedtensor(tensor):
            dims.append(functorch.maybe_get_bdim(tensor))
        tensor = functorch.get_unwrapped(tensor)
    return tensor, dims


@contextmanager
def outside_transforms() -> Iterator[None]:
    """Runs ops on plain tensors as if no torch.func transform were active, and gives their results no tangents."""
    with torch._C._DisableFuncTorch(), torch.autograd.forward_ad._set_fwd_grad_enabled(False):
        yield


def applied_function(fn: Any, args: Any) -> Any:
    """Returns the custom Function that a function mode's call applies, as it does under torch.func, or else None."""
    return args[0] if type(fn).__name__ == "CustomFunctionHigherOrderOperator" else None


def is_forward_mode() -> bool:
    """Returns whether forward-mode AD is on, so that a tensor may carry a tangent."""
    return torch.autograd.forward_ad._current_level >= 0


def function_modes() -> list[Any]:
    """Returns this thread's torch function modes, the outermost first."""
    return list(torch.overrides._get_current_function_mode_stack())


def set_function_modes(modes: list[Any]) -> None:
    for _ in function_modes():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def is_default_device_mode(mode: Any) -> bool:
    """Returns whether this is the mode behind `torch.set_default_device`, which must stay the outermost."""
    return mode is getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides ops from the function and dispatch modes that are active now. Modes entered inside work as usual."""
    modes = function_modes()
    if modes:
        set_function_modes([])
    try:
        with _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext():
            yield
    finally:
        if modes:
            set_function_modes(modes)


def optimizer_step_depth() -> int:
    """Returns how many calls of an optimizer's `step` this thread is inside."""
    depth, frame = 0, sys._getframe().f_back
    while frame is not None:
        depth += frame.f_code.co_name == "wrapper" and frame.f_code.co_filename == _OPTIMIZER_FILE
        frame = frame.f_back
    return depth


_OPTIMIZER_FILE = torch.optim.Optimizer.__init__.__code__.co_filename


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Returns whether the optimizer has step hooks of its own. They run between the global hooks and the step."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


# The owner and name of the function that starts each backward pass, from its roots and `accumulate_grad`.
BACKWARD_ENTRY: tuple[Any, str] = (torch.autograd, "_engine_run_backward")


def is_transforming() -> bool:
    """Returns whether vmap, torch.func.grad or a JIT trace is running, where tensors are not plain values."""
    return bool(torch._C._are_functorch_transforms_active() or torch._C._is_tracing())


def is_batched(tensor: torch.Tensor | None) -> bool:
    """Returns whether vmap has wrapped this tensor, as it does the gradients under `is_grads_batched`."""
    functorch = torch._C._functorch
    return tensor is not None and (functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor))


def next_sequence_number() -> int:
    """Returns the number that the next autograd node made on this thread will have."""
    return int(torch._C._autograd._get_sequence_nr())


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def storage_identity(tensor: torch.Tensor) -> int:
    """Returns a number that a tensor shares only with its views, for as long as they live."""
    return int(tensor.untyped_storage()._cdata)


def version(tensor: torch.Tensor) -> int:
    """Returns a counter that rises with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


# The code of the frame that runs a module's forward, with the module as `self`.
MODULE_CALL = torch.nn.Module._call_impl.__code__


def fp32_precision(kind: str) -> str:
    """Returns the CUDA setting for "matmul", "conv" or "rnn", which exists from torch 2.9.

    Before 2.11, the first nn.LSTM on a GPU imports a module that hides `torch.backends.cudnn.rnn.fp32_precision`.
    """
    return str(torch._C._get_fp32_precision_getter("cuda", kind))


def private_use_name() -> str:
    """Returns the type of device that an out-of-tree backend has named PrivateUse1, or else "privateuseone"."""
    return str(torch._C._get_privateuse1_backend_name())


def leaf_of(node: Any) -> torch.Tensor | None:
    """Returns the leaf tensor whose gradient this autograd node accumulates, or None for any other node."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def function_of(node: Any) -> Any:
    """Returns the custom Function whose backward an autograd node runs, or None for a node of torch's own."""
    return getattr(node, "_forward_cls", None)


def is_cast_node(node: Any) -> bool:
    """Returns whether this autograd node is the backward of a cast, such as autocast makes."""
    return bool(node.name() == "ToCopyBackward0")


def is_once_differentiable_node(node: Any) -> bool:
    """Returns whether this is the node with which `once_differentiable` refuses a second backward pass."""
    return node is not None and node.name() == "torch::autograd::Error"


def is_bookkeeping_node(node: Any) -> bool:
    """Returns whether autograd may have made this node by itself, as it does when a view's base changes."""
    return bool(node.name().startswith(("AsStridedBackward", "ViewBackward", "torch::autograd::")))


def scaler_state(optimizer: torch.optim.Optimizer) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Returns the overflow flag and the loss scale that a GradScaler hands to a fused optimizer for one step."""
    return getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)


def around_compiled_calls(enter: Any) -> AbstractContextManager[Any]:
    """Inside this block, each compiled function calls `enter()` as it starts, and calls the result as it ends."""
    from unittest.mock import patch

    from torch._dynamo.eval_frame import OptimizeContext

    # It is an attribute of each instance, so only the code that sets it shows that it exists.
    constructors = [vars(kind)["__init__"] for kind in OptimizeContext.__mro__[:-1] if "__init__" in vars(kind)]
    if not any("enter_exit_hooks" in init.__code__.co_names for init in constructors):
        raise AttributeError("Dynamo's contexts have no attribute 'enter_exit_hooks'")

    class Hooks(list[Any]):
        """Iterates over one more hook, while the hooks that Dynamo appends still go to its own list."""

        def __init__(self, context: Any) -> None:
            self.own = vars(context)["enter_exit_hooks"]
            super().__init__([*self.own, enter])

        def append(self, hook: Any) -> None:
            self.own.append(hook)

    hooks = property(Hooks, lambda context, own: vars(context).update(enter_exit_hooks=own))
    return patch.object(OptimizeContext, "enter_exit_hooks", hooks, create=True)


def around_graph_compiles(compile_graph: Any) -> AbstractContextManager[Any]:
    """Inside this block, Dynamo runs `compile_graph(graph, backend)` for each graph that is not being exported.

    `backend()` compiles the graph as usual. Dynamo then uses the function that `compile_graph` returns.
    """
    from unittest.mock import patch

    from torch._dynamo.output_graph import OutputGraph

    original = OutputGraph.call_user_compiler

    def call_user_compiler(output: Any, graph: Any, *rest: Any) -> Any:
        def backend() -> Any:
            return original(output, graph, *rest)

        return backend() if output.export else compile_graph(graph, backend)

    return patch.object(OutputGraph, "call_user_compiler", call_user_compiler)


def copy_backend_attributes(compiled: Any, wrapper: Any) -> None:
    """Gives a wrapper the attributes of a backend's function, except those that would make Dynamo unwrap it."""
    if not isinstance(compiled, torch.nn.Module):
        attributes = getattr(compiled, "__dict__", {})
        vars(wrapper).update({name: value for name, value in attributes.items() if not name.startswith("_torchdynamo")})
    wrapper.__wrapped__ = compiled


def placeholder_label(placeholder: str) -> str:
    """Returns `fc.weight` for the graph input that Dynamo names `l_self_modules_fc_parameters_weight_`."""
    plain = re.sub(r"^[lg]_+(self|fn)?_*", "", placeholder, flags=re.IGNORECASE)
    return re.sub(r"(^|_+)(modules|parameters|buffers)_", ".", plain).strip("._") or placeholder


# The arguments of an aten op, by name.
Given = dict[str, Any]


def by_name(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Given:
    """Returns an aten op's arguments by the names in its schema. Those left at their defaults are missing."""
    return dict(zip(argument_names(op), args, strict=False)) | kwargs


def split_arguments(op: Any, given: Given) -> tuple[list[Any], Given]:
    """Undoes `by_name`."""
    by_keyword = {argument.name for argument in op._schema.arguments if argument.kwarg_only}
    args = [value for name, value in given.items() if name not in by_keyword]
    return args, {name: value for name, value in given.items() if name in by_keyword}


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """Returns whether the forward of a custom Function is running. Unlike `no_grad`, that turns forward mode off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Turns cuDNN and MIOpen off. The public `torch.backends.cudnn.flags` would reset their TF32 flag too."""
    before = torch.backends.cudnn.enabled
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(before)


def traced_value(node: Any) -> Any:
    """Returns the fake tensor, or other value, that Dynamo computed for a node of its graph."""
    return node.meta.get("example_value")


def is_transform_node(node: Any) -> bool:
    """Returns whether this node of Dynamo's graph enters a torch.func transform or forward-mode AD."""
    return getattr(node.target, "__name__", "").endswith(("_increment_nesting", "_enter_dual_level"))


@contextmanager
def around_clipping(function: Any, wrap: Any) -> Iterator[None]:
    """Inside this block, one of torch's clipping functions runs `wrap(body)` in place of its body.

    Programs bind these functions at import, so a patch of the name would miss them. Each is a `no_grad` wrapper, which
    finds its body in a cell of its closure.
    """
    while function.__code__.co_name != "_no_grad_wrapper":  # A library has wrapped it again.
        function = function.__wrapped__
    cell = function.__closure__[function.__code__.co_freevars.index("func")]
    body = cell.cell_contents
    cell.cell_contents = wrap(body)
    try:
        yield
    finally:
        cell.cell_contents = body


def before_process_group_ends(callback: Any) -> AbstractContextManager[Any]:
    """Inside this block, `destroy_process_group` runs `callback()` while the rank and the store can still be read.

    Programs bind that function at import, so a patch of its name would miss them.
    """
    from unittest.mock import patch

    if not torch.distributed.is_available():
        return nullcontext()
    c10d = torch.distributed.distributed_c10d
    update = c10d._update_default_pg

    def hooked_update(group: Any) -> None:
        if group is None:
            callback()
        update(group)

    return patch.object(c10d, "_update_default_pg", hooked_update)


def around_gradchecks(run: Any) -> AbstractContextManager[Any]:
    """Inside this block, `gradcheck` and `gradgradcheck` call `run(check, arguments)`, where `check()` does their work.

    `arguments` has those of `gradcheck` by name. Programs bind it at import, so a patch of its name would miss them.
    """
    from inspect import signature
    from unittest.mock import patch

    module = import_module("torch.autograd.gradcheck")
    helper = module._gradcheck_helper

    def hooked_helper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return run(partial(helper, *args, **kwargs), signature(helper).bind(*args, **kwargs).arguments)

    return patch.object(module, "_gradcheck_helper", hooked_helper)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


# These are the methods of a process group behind `all_gather` and `all_gather_into_tensor`, in one version or another.
GATHER_METHODS = ("allgather", "_allgather_base", "all_gather_single")


def has_saved_tensor_hooks() -> bool:
    """Returns whether tensors that are saved now go through hooks, as under a checkpoint or an offload."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


@cache
def _saved_names(kind: Any) -> tuple[str, ...]:
    return tuple(name.removeprefix("_raw_saved_") for name in dir(kind) if name.startswith("_raw_saved_"))


def saved_tensors(node: Any) -> dict[str, torch.Tensor]:
    """Returns what an autograd node has saved, by name. It returns nothing where autograd itself would raise."""
    try:
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            found = {"tensors": getattr(node, "to_save", None) or node.saved_tensors}
        else:
            found = {name: getattr(node, f"_saved_{name}") for name in _saved_names(node.__class__)}
    except RuntimeError:
        return {}
    for name, tensors in [item for item in found.items() if isinstance(item[1], tuple)]:
        found |= {f"{name}[{index}]": tensor for index, tensor in enumerate(tensors)}
    return {name: tensor for name, tensor in found.items() if isinstance(tensor, torch.Tensor)}


@contextmanager
def around_checkpoint_saves(first_time: Any, second_time: Any) -> Iterator[None]:
    """Shows each tensor that a checkpoint which is not reentrant saves, in its forward pass and when it recomputes.

    Each of the two takes an object that stands for the checkpoint, and returns the function that is given the tensors.
    """
    from unittest.mock import patch

    from torch.utils.checkpoint import _checkpoint_hook, _recomputation_hook

    def showing(kind: Any, observer_for: Any) -> AbstractContextManager[Any]:
        initialize = kind.__init__

        def hooked_init(hooks: Any, frame: Any, *args: Any) -> None:
            initialize(hooks, frame, *args)
            pack, observe = hooks.pack_hook, observer_for(frame)

            def hooked_pack(tensor: torch.Tensor) -> Any:
                observe(tensor)
                return pack(tensor)

            hooks.pack_hook = torch.compiler.disable(hooked_pack)

        return patch.object(kind, "__init__", hooked_init)

    with showing(_checkpoint_hook, first_time), showing(_recomputation_hook, lambda frame: second_time(frame())):
        yield


def holds_local_norm(placement: Any) -> bool:
    """Returns whether a DTensor with this placement holds, on each rank, the norm of that rank's shards."""
    return type(placement).__name__ == "_NormPartial" or getattr(placement, "reduce_op", None) == "max"


def version_preserved(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """When this block ends, autograd no longer counts the changes in place that the tensor had inside it."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)


def replays_cuda_graphs(device: torch.device) -> bool:
    """Returns whether compiled code has run as CUDA graphs on this device, as under `mode="reduce-overhead"`."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or device.type != "cuda":
        return False
    return trees.get_manager(device.index or 0, create_if_none_exists=False) is not None


def example_value(node: torch.fx.Node) -> Any:
    """Returns the fake result that Dynamo noted for a node of its graph, or None."""
    return node.meta.get("example_value")


def is_higher_order(op: Any) -> bool:
    return isinstance(op, torch._ops.HigherOrderOperator)


# These are the types of what TorchScript compiles.
SCRIPT_CALLABLES: tuple[Any, Any] = (torch._C.ScriptMethod, torch._C.ScriptFunction)


def script_module_tensors(module: Any) -> dict[str, torch.Tensor]:
    """Returns the parameters and buffers of the `owner` of a TorchScript method, by their dotted paths."""
    holders: list[Any] = [torch._C.ParameterDict(module), torch._C.BufferDict(module)]
    own = (item for holder in holders for item in holder.items())
    found = {name: tensor for name, tensor in own if isinstance(tensor, torch.Tensor)}
    for prefix, child in torch._C.ModuleDict(module).items():
        found |= {f"{prefix}.{name}": tensor for name, tensor in script_module_tensors(child).items()}
    return found


def unoptimized_copy(compiled: Any) -> Any:
    """Returns a TorchScript function with the same graph and an executor of its own. A method's takes `self` first."""
    return torch._C._create_function_from_graph(compiled.name, compiled.inlined_graph)


def import_from_torch_tests(module: str) -> Any:
    """Imports a module of torch.testing._internal, and leaves torch's settings and generator as they were."""
    from unittest.mock import patch

    # The import freezes the backend flags, which leaving this block undoes. Older releases also parse sys.argv.
    unfreezing = getattr(torch.backends, "__allow_nonbracketed_mutation")
    with unfreezing(), torch.random.fork_rng([]), patch.object(sys, "argv", sys.argv[:1]):
        return import_module(f"torch.testing._internal.{module}")
