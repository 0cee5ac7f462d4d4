"""Reads autograd's graph and the state of its engine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch

# The owner and name of the function that starts each backward pass, from its roots and `accumulate_grad`.
BACKWARD_ENTRY: tuple[Any, str] = (torch.autograd, "_engine_run_backward")


def current_node() -> Any:
    """Returns the autograd node whose backward is running on this thread, or None."""
    return torch._C._current_autograd_node()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """Returns whether the forward of a custom Function is running. Unlike `no_grad`, that turns forward mode off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def next_sequence_number() -> int:
    """Returns the number that the next autograd node made on this thread will have."""
    return int(torch._C._autograd._get_sequence_nr())


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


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


def has_saved_tensor_hooks() -> bool:
    """Returns whether tensors that are saved now go through hooks, as under a checkpoint or an offload."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


@cache
def saved_names(kind: Any) -> tuple[str, ...]:
    return tuple(name.removeprefix("_raw_saved_") for name in dir(kind) if name.startswith("_raw_saved_"))


def saved_value(node: Any, name: str, may_be_hooked: bool) -> Any:
    """Returns one tensor or number that a node of torch's own has saved, or None if it is gone or is not at hand.

    A tensor that was saved through hooks is not, since unpacking it would run a checkpoint's block again. Older
    releases do not show the hooks, and there `may_be_hooked` decides.
    """
    try:
        raw = getattr(node, f"_raw_saved_{name}", None)
        if isinstance(raw, tuple) or (raw is not None and getattr(raw, "unpack_hook", may_be_hooked)):
            return None
        return getattr(node, f"_saved_{name}", None)
    except RuntimeError:
        return None


def saved_tensors(node: Any) -> dict[str, torch.Tensor]:
    """Returns what an autograd node has saved, by name. It returns nothing where autograd itself would raise."""
    try:
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            found = {"tensors": getattr(node, "to_save", None) or node.saved_tensors}
        else:
            found = {name: getattr(node, f"_saved_{name}") for name in saved_names(node.__class__)}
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
