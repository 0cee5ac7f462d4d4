"""Two real torchrun agents, as two nodes."""

import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from gradlint.report import store

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface has another name")

# torchrun's store would listen on every interface. It adopts a server that its process already has on that port.
AGENT = """
import sys
from torch.distributed import TCPStore, run
_, port, descriptor, *arguments = sys.argv
if descriptor:
    store = TCPStore("127.0.0.1", int(port), is_master=True, multi_tenant=True, master_listen_fd=int(descriptor))
run.main(["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}", *arguments])
"""


@pytest.fixture
def torchrun(tmp_path, command_env):
    agents = []

    def start(ranks_on_nodes, *arguments):
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            for node, ranks in enumerate(ranks_on_nodes):
                passed = [] if node else [listener.fileno()]
                command = [sys.executable, "-c", AGENT, str(listener.getsockname()[1]), "".join(map(str, passed))]
                command += [f"--node-rank={node}", f"--nproc-per-node={ranks}", "-m", "gradlint", *arguments]
                env = command_env | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
                agents.append(psutil.Popen(command, cwd=tmp_path, env=env, pass_fds=passed, stdout=subprocess.PIPE))
        return agents

    yield start
    for agent in agents:
        with suppress(psutil.NoSuchProcess), agent:
            for process in (*agent.children(), agent):
                process.kill()


def scan(tmp_path, settings):
    (tmp_path / "scan.yaml").write_text(f"probes: {{misbehaving: {settings}}}")
    return "scan", "--config=scan.yaml", "--device=cpu", "--json"


def test_a_fault_is_pinned_to_its_rank_and_a_killed_worker_stops_nothing(torchrun, tmp_path):
    first, second = torchrun((1, 1), *scan(tmp_path, "{how: [killed, wrong], rank: 1, world: [1, 3]}"))
    report = store.parse(first.communicate(timeout=300)[0], "stdout")
    assert (second.communicate(timeout=300)[0], first.returncode, second.returncode) == (b"", 1, 0)
    assert [(r.params["how"], r.ranks, r.rank, r.status) for r in report.results] == [
        ("killed", 1, 0, "pass"),
        ("killed", 1, 1, "error"),
        ("wrong", 1, 0, "pass"),
        ("wrong", 1, 1, "fail"),
        ("killed", 2, 0, "skip"),
        ("killed", 2, 1, "error"),
        ("wrong", 2, 0, "pass"),
    ]
    assert {result.host for result in report.results} == {socket.gethostname()}
    assert not report.partial and len(list(tmp_path.glob(".gradlint/**/*.json*"))) == 1


def test_a_killed_rank_leaves_a_partial_report(torchrun, tmp_path, wait_until):
    first, _ = torchrun((2, 1), *scan(tmp_path, "{how: [mark, stuck], rank: 1}"))
    wait_until(lambda: (tmp_path / "stuck").exists() and (tmp_path / "mark-0").exists())
    (victim,) = [rank for rank in first.children() if rank.environ().get("RANK") == "1"]
    # Results leave a rank every tenth of a second.
    with suppress(psutil.TimeoutExpired):
        victim.wait(1)
    victim.kill()
    report = store.parse(first.communicate(timeout=300)[0], "stdout")
    assert report.partial and not report.fleet[1].finished
    assert [result.params["how"] for result in report.results if result.rank == 1] == ["mark"]
    assert list(tmp_path.glob(".gradlint/**/*.json*"))


TRAIN = """
import torch, torch.distributed as dist

dist.init_process_group("gloo")
calls = 0


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return (2 + dist.get_rank()) * grad


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        global calls
        total = x.clone()
        dist.all_reduce(total)
        calls += 1
        return total

    @staticmethod
    def backward(ctx, grad):
        return grad


model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    Summed.apply(Double.apply(model(torch.randn(16, 8)))).square().mean().backward()
    optimizer.step()
assert calls == 3, "a collective was replayed"
dist.destroy_process_group()
"""


def test_an_audit_gives_one_report_and_replays_no_collective(torchrun, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    first, second = torchrun((1, 1), "run", "-o", "report.json", "train.py")
    assert (second.wait(300), first.wait(300)) == (0, 1)
    report = store.parse((tmp_path / "report.json").read_bytes(), "report.json")
    assert {(result.rank, "Double" in result.op) for result in report.findings} == {(1, True)}
    assert {result.rank for result in report.results if result.status == "pass"} == {0, 1}
    assert not report.partial


SLOW_FIRST_RANK = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.randn(4, 4, requires_grad=True).exp().sum().backward()
if dist.get_rank() == 0:
    time.sleep(3)
dist.destroy_process_group()
"""


def test_a_rank_may_report_before_rank_0_closes_the_scripts_store(tmp_path, command_env):
    """With this variable, rank 0 hosts the store in place of torchrun, as it always does in torch 2.4."""
    (tmp_path / "train.py").write_text(SLOW_FIRST_RANK)
    env = command_env | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*launch, "-m", "gradlint", "run", "-o", "r.json", "train.py"], cwd=tmp_path, env=env, timeout=120)
    report = store.load(tmp_path / "r.json")
    assert not report.partial and report.fleet is not None
