"""`gradlint run`, as a command."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gradlint.cli import main
from gradlint.report import store

TRAIN = """
import os, sys
assert "torch" not in sys.modules
import torch
from helper import ROWS

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 3 * ROWS
    def __getitem__(self, index):
        return torch.arange(64.0).add(index).sin().add(3).bfloat16()

if __name__ == "__main__":
    print(sys.argv, __file__, sys.path[0])
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64)).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for rows in torch.utils.data.DataLoader(Rows(), ROWS, num_workers=1):
        model(rows).float().sub(3).square().mean().backward()
        optimizer.step()
        print("loss", model[0].weight.sum().item(), flush=True)
        if "--wait" in sys.argv:
            sys.stdin.read()
    os.chdir("/")
    if "--raise" in sys.argv:
        torch.ones(2, requires_grad=True) @ torch.ones(3)
"""
GRADLINT = [sys.executable, "-m", "gradlint"]


@pytest.fixture(autouse=True)
def _scripts(_scratch):
    Path("app").mkdir()
    Path("app/train.py").write_text(TRAIN)
    Path("app/helper.py").write_text("ROWS = 4096")


def call(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_a_script_that_raises_behaves_as_under_python_and_leaves_a_report():
    arguments = ["app/train.py", "--raise", "-o", "--help", "--", "x y"]
    plain, audited = call(sys.executable, *arguments), call(*GRADLINT, "run", "-o", "out.json", *arguments)
    assert (audited.returncode, audited.stdout) == (1, plain.stdout)
    assert plain.stderr in audited.stderr
    report = store.load(store.saved()[0])
    assert report.coverage.steps == 3 == json.loads(Path("out.json").read_text())["coverage"]["steps"]
    assert any(
        result.op == "layer_norm" and Path(result.source) == Path("app/train.py:19") for result in report.results
    )


def test_steps_stops_a_script_on_the_fixed_kernels():
    done = call(*GRADLINT, "run", "--fix", "--steps", "2", "app/train.py")
    assert done.stdout.count("\nloss ") == 1 and "Checked" in done.stdout
    results = store.load(store.saved()[0]).results
    assert [result.status for result in results if result.op == "layer_norm"] == ["pass"]


@pytest.mark.posix
def test_a_terminated_script_leaves_a_partial_report():
    command = [*GRADLINT, "run", "app/train.py", "--wait"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("loss") for line in process.stdout)
        process.send_signal(signal.SIGTERM)
        assert "PARTIAL" in process.stdout.read()
    assert process.returncode == 143 and store.load(store.saved()[0]).judged


@pytest.mark.parametrize(("ending", "status"), [("sys.exit(7)", 7), ("sys.exit('no')", 1), ("pass", 2)])
def test_a_module_keeps_its_status_and_nothing_judged_is_no_success(ending, status):
    Path("app/short.py").write_text(f"import sys\nprint(__name__, sys.argv[1:], __package__)\n{ending}")
    done = call(*GRADLINT, "run", "-m", "app.short", "-v")
    assert (done.returncode, done.stdout) == (status, "__main__ ['-v'] app\n")
    assert "did not import torch" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "no such script"),
        (["-o", "nowhere/out.json", "app/train.py"], "folder does not exist"),
        (["--budget", "0", "app/train.py"], "more than 0"),
        (["--baseline", "app/helper.py", "app/train.py"], "not a gradlint report"),
        (["--baseline", "scan.json", "app/train.py"], "cannot be the baseline"),
        (["--baseline", "scan.json", "-o", "scan.json", "app/train.py"], "would overwrite"),
        (["--references", "missing.py", "app/train.py"], "cannot read the references"),
    ],
)
def test_bad_input_is_refused_before_the_script_runs(arguments, words, capsys):
    scan = {"schema_version": 1, "environment": {"torch": "2", "device": "cpu"}, "results": []}
    Path("scan.json").write_text(json.dumps(scan))
    assert main(["run", *arguments]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("first", ["import torchvision", "import importlib; importlib.import_module('torch.nn')"])
def test_the_audit_starts_however_torch_is_first_imported(first):
    pytest.importorskip("torchvision")
    body = "import sys\nsys.modules['torch'].ones(3, requires_grad=True).sin().sum().backward()"
    Path("app/late.py").write_text(f"{first}\n{body}")
    done = call(*GRADLINT, "run", "app/late.py")
    assert done.returncode == 0 and "2 of the 2 with a backward pass" in done.stdout


def test_a_baseline_accepts_a_finding_that_has_moved_and_no_other():
    def audit(padding, rows, more, *options):
        lookup = f"torch.nn.Embedding(2, 8).bfloat16()(torch.zeros({rows}).long()).sum().backward()"
        Path("app/moving.py").write_text(f"{padding}import torch\n{lookup}\n{more}")
        return call(*GRADLINT, "run", *options, "app/moving.py")

    assert audit("", 4096, "", "-o", "base.json").returncode == 1
    moved = audit("\n\n", 4000, "", "--baseline", "base.json")
    assert moved.returncode == 0 and "No finding changed" in moved.stdout
    norm = "torch.nn.LayerNorm(8).bfloat16()(torch.arange(8.0).expand(65536, 8).bfloat16()).sum().backward()"
    grown = audit("", 4096, norm, "--baseline", "base.json")
    assert grown.returncode == 1 and "Against the baseline: 1 new" in grown.stdout
