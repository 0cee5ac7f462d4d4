"""Compiled graphs call the fixed kernels, or say that they cannot."""

import pytest
import torch
from torch.nn import functional

from gradlint.fixes.compiled import fixing_graphs
from gradlint.torch_private import reset_compiler

INDICES = torch.zeros(4096, dtype=torch.long)


@pytest.fixture
def unfixed():
    reset_compiler()
    heard = []
    with fixing_graphs(heard.append):
        yield heard
    reset_compiler()


@pytest.mark.parametrize(
    "lookup",
    [
        lambda table: functional.embedding(INDICES, table),
        lambda table: torch.embedding(table, INDICES),
        lambda table: torch.utils.checkpoint.checkpoint(functional.embedding, INDICES, table, use_reentrant=False),
    ],
)
def test_a_compiled_embedding_sums_exactly(unfixed, lookup):
    table = torch.zeros(2, 8, dtype=torch.bfloat16, requires_grad=True)
    torch.compile(lookup, backend="aot_eager", fullgraph=True)(table).sum().backward()
    assert (table.grad[0, 0].item(), unfixed) == (4096, [])


@pytest.mark.parametrize("layer_norm", [functional.layer_norm, torch.layer_norm])
def test_a_compiled_layer_norm_sums_exactly(unfixed, layer_norm):
    rows = torch.arange(8.0).expand(4096, 8).bfloat16()
    weight, bias = (torch.ones(8, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    torch.compile(lambda: layer_norm(rows, [8], weight, bias), backend="aot_eager")().sum().backward()
    assert (bias.grad[0].item(), unfixed) == (4096, [])


@pytest.mark.parametrize(
    "function",
    [
        lambda table: torch.ops.aten.embedding.default(table, INDICES),
        torch.func.grad(lambda table: functional.embedding(INDICES, table).sum()),
    ],
)
def test_what_cannot_be_fixed_still_runs_and_is_named(unfixed, function):
    table = torch.ones(2, 8)
    assert torch.equal(torch.compile(function, backend="aot_eager", fullgraph=True)(table), function(table))
    assert len(unfixed) == 1 and "a compiled embedding" in unfixed[0]
