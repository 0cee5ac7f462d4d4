"""Turns `torch.compile` off, hooks into it, and reads its graphs."""

from __future__ import annotations

import re
import sys
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import torch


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


def is_compiling() -> bool:
    """Returns whether Dynamo or a backend is at work. In torch 2.4, the public function is false inside a backend."""
    return torch.compiler.is_compiling() or torch._guards.CompileContext.try_get() is not None


def reset_compiler() -> None:
    torch._dynamo.reset()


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


def is_module_state(placeholder: str) -> bool:
    """Returns whether the graph input with this name is a parameter, buffer or other attribute of a module."""
    return bool(re.search(r"^[lg]_+self_|_(modules|parameters|buffers)_", placeholder, flags=re.IGNORECASE))


def example_value(node: torch.fx.Node) -> Any:
    """Returns the fake result that Dynamo noted for a node of its graph, or None."""
    return node.meta.get("example_value")


def is_transform_node(node: Any) -> bool:
    """Returns whether this node of Dynamo's graph enters a torch.func transform or forward-mode AD."""
    return getattr(node.target, "__name__", "").endswith(("_increment_nesting", "_enter_dual_level"))


def replays_cuda_graphs(device: torch.device) -> bool:
    """Returns whether compiled code has run as CUDA graphs on this device, as under `mode="reduce-overhead"`."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or device.type != "cuda":
        return False
    return trees.get_manager(device.index or 0, create_if_none_exists=False) is not None
