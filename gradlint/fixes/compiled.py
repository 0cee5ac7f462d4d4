"""Puts the fixed kernels into the graphs that torch.compile makes.

Inductor writes its own code for embeddings and layer norms, so a kernel in the dispatcher never runs for those. It
does call a custom op. The other patched ops are ones that it leaves to the dispatcher.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.nn import functional

from gradlint.fixes.embedding import embedding
from gradlint.fixes.layer_norm import layer_norm
from gradlint.native.formats import FORMATS
from gradlint.torch_private import around_graph_compiles, example_value, is_transform_node

_GENERATED_OPS = ("embedding", "layer_norm", "native_layer_norm")
_MODULES = {nn.Embedding: "embedding", nn.LayerNorm: "layer_norm"}


def torch_embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    padding = None if padding_idx < 0 else padding_idx
    return embedding(indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)


def torch_layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return layer_norm(input, normalized_shape, weight, bias, eps)


_DROP_INS: dict[Any, Callable[..., Tensor]] = {
    functional.embedding: embedding,
    functional.layer_norm: layer_norm,
    torch.embedding: torch_embedding,
    torch.layer_norm: torch_layer_norm,
}


def _generated_op(graph: GraphModule, node: Node) -> str | None:
    """Returns the name of the node's op, if it is a patched one for which Inductor writes its own code."""
    if node.op == "call_module":  # Older compilers do not trace into torch's modules.
        module = graph.get_submodule(str(node.target))
        return next((name for kind, name in _MODULES.items() if isinstance(module, kind)), None)
    name = getattr(node.target, "__name__", "").partition(".")[0]
    is_fixed = "gradlint" in getattr(node.target, "__module__", "") or str(node.target).startswith("gradlint")
    return name if node.op == "call_function" and name in _GENERATED_OPS and not is_fixed else None


def _takes_plain_tensors(node: Node) -> bool:
    tensors = [value for value in map(example_value, node.all_input_nodes) if isinstance(value, Tensor)]
    is_subclass = any(hasattr(tensor, "__tensor_flatten__") or tensor.is_nested for tensor in tensors)
    return not is_subclass and any(tensor.dtype in FORMATS for tensor in tensors)


def fixing_graphs(report_unfixed: Callable[[str], None]) -> AbstractContextManager[Any]:
    """Graphs compiled inside this block call the drop-in ops. `report_unfixed` is told once of each op that cannot."""
    reported = set()

    def compile_graph(graph: GraphModule, backend: Callable[[], Any]) -> Any:
        parts = [part for part in graph.modules() if isinstance(part, GraphModule)]
        # The drop-in ops support neither torch.func nor forward mode.
        transforms = any(is_transform_node(node) for part in parts for node in part.graph.nodes)
        for part in parts:
            for node in part.graph.nodes:
                if not (op := _generated_op(part, node)):
                    continue
                if node.target in _DROP_INS and _takes_plain_tensors(node) and not transforms:
                    node.target = _DROP_INS[node.target]
                    part.recompile()
                elif op not in reported:
                    reported.add(op)
                    report_unfixed(f"a compiled {op}, for which Inductor writes its own kernel; run it uncompiled")
        return backend()

    return around_graph_compiles(compile_graph)
