"""Calls on DTensors are judged by their local shards."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import json, sys, torch, gradlint
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from benchmarks.audit_faults import planted

def train(memory=4096):
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "3": RowwiseParallel(),
    }
    parallelize_module(model, mesh, plan)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gradlint.watch(save=False, memory=memory) as watcher:
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, 16, 64)).tanh().square().mean().backward()
            optimizer.step()
    report = watcher.report
    others = [(r.op, r.message) for r in report.results if r.is_finding or r.unjudged]
    return report.coverage.judged_weights == report.coverage.weights > 0, others

mesh = init_device_mesh("cpu", (2,))
found = {"whole": train(), "in pieces": train(memory=4)}
with planted(torch.ops.aten.gelu_backward.default, False):
    found["faulty"] = train()
if mesh.get_rank() == 0:
    print(json.dumps(found))
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="torchrun is tested on Linux")
def test_tensor_parallel_layers_are_covered_and_a_fault_is_pinned(tmp_path, monkeypatch):
    if not hasattr(pytest.importorskip("torch.distributed.tensor"), "Shard"):
        pytest.skip("this torch has no public DTensor")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "train.py"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    found = json.loads(finished.stdout.splitlines()[-1])
    assert found["whole"] == found["in pieces"] == [True, []]
    assert [op for op, _ in found["faulty"][1]] == ["gelu"]
