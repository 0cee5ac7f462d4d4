import os
import shutil
import subprocess
import sys

import pytest
import torch

from gradlint import ops
from gradlint.native import host, launch


def all_gradients():
    generator = torch.Generator().manual_seed(0)
    table, maps = (torch.randn(s, generator=generator).requires_grad_() for s in ((2100, 70), (9, 70, 16, 16)))
    indices = torch.randint(-2000, 300, (50, 60), generator=generator).clamp(min=0)
    boxes = [8 * torch.rand(20, 4, generator=generator).cumsum(1)] * 2
    outputs = [
        ops.embedding(indices, table),
        ops.embedding_bag(indices, table),
        ops.layer_norm(table, [70], table[0], table[1]),
        ops.layer_norm(maps, [16], table[0, :16], table[1, :16]),
        ops.roi_align(maps, boxes, 5),
        ops.SyncBatchNorm(70)(maps),
        ops.SyncBatchNorm(70)(table),
    ]
    return outputs, [torch.autograd.grad(y, (table, maps), y.detach() + 1, materialize_grads=True) for y in outputs]


@pytest.mark.parametrize("own_threads", [False, True])
def test_the_bits_do_not_depend_on_the_number_of_threads(monkeypatch, own_threads):
    if own_threads:
        monkeypatch.setattr(host, "_torch_openmp", lambda: None)
    results = []
    for threads in (1, 2, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(all_gradients())
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_use_threads_and_patch_does_not_import_the_compiler():
    script = """
import os, signal, sys, torch
import gradlint, torch.nn.functional as F
patched = gradlint.patch("layer_norm")
patched.__enter__()
torch.set_num_threads(2)
x = torch.randn(512, 512, requires_grad=True)
y = F.layer_norm(x, [512])
if os.fork() == 0:
    signal.alarm(30)
    os._exit((F.layer_norm(x, [512]).detach().numpy() != y.detach().numpy()).any().item())
assert os.wait()[1] == 0
y.sum().backward()
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_a_missing_library_says_how_to_build_it(monkeypatch):
    monkeypatch.setattr(host, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="pip install"):
        host.library.__wrapped__()


def test_a_library_built_from_other_source_is_refused(monkeypatch, tmp_path):
    edited = shutil.copytree(host.SOURCES, tmp_path / "csrc")
    monkeypatch.setattr(host, "SOURCES", edited)
    host.library.__wrapped__()
    header = edited / "embedding.h"
    header.write_bytes(header.read_bytes().replace(b"int* winners", b"Index* winners"))
    with pytest.raises(ImportError, match="another version"):
        host.library.__wrapped__()


def test_arguments_that_the_library_does_not_expect_never_reach_it():
    with pytest.raises(ImportError, match="another version"):
        launch.launch("Transpose", torch.ones(1), 0, None)
    with pytest.raises(RuntimeError, match="same device"):
        launch.launch("Transpose", torch.ones(1), 0, torch.ones(1, device="meta"))
