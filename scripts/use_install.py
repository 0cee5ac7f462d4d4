"""Uses each part of an installed gradlint once. check_installs.py runs it with a new venv's Python."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

GRADLINT = str(Path(sys.executable).with_name("gradlint"))

# Run with -c, so that a checkout in the working folder shadows the installed package.
API = """
import torch, gradlint

class Wrong(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2.1)

x = torch.randn(64, 48, requires_grad=True)
gradlint.assert_gradients(torch.nn.functional.silu, x)
assert gradlint.check(Wrong.apply, x).results[0].status == "fail"
table = torch.zeros(8, 4, dtype=torch.bfloat16, requires_grad=True)
with gradlint.patch():
    torch.nn.functional.embedding(torch.zeros(4096, dtype=torch.long), table).sum().backward()
assert table.grad[0, 0] == 4096
print(gradlint.__file__)
"""

TRAINING = """
import torch

class Wrong(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2.1)

model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.LayerNorm(32), torch.nn.GELU(), torch.nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(Wrong.apply(model(torch.randn(8, 16))), torch.arange(8) % 4).backward()
    optimizer.step()
"""


def run(*command: str, statuses: tuple[int, ...] = (0,)) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    said = f"{command} exited with {done.returncode}:\n{done.stdout[-1500:]}{done.stderr[-1500:]}"
    assert done.returncode in statuses and "Traceback" not in done.stderr, said
    return done.stdout


def having(report: dict[str, Any], *statuses: str) -> list[dict[str, Any]]:
    return [result for result in report["results"] if result["status"] in statuses]


def scan() -> dict[str, Any]:
    report = json.loads(run(GRADLINT, "scan", "--profile", "quick", "--device", "cpu", "--json", statuses=(0, 1)))
    assert not having(report, "error"), [(r["id"], r["message"]) for r in having(report, "error")][:5]
    assert all(result["message"] for result in having(report, "skip")), "a skip has no reason"
    assert having(report, "pass") and report["environment"]["fixed_kernels"] == "host build", report["environment"]
    return report


def reproduce() -> None:
    """Torch's CPU kernel sums a hot token's rows in bfloat16. The script must agree with the probe either way."""
    probe = ("probe", "embedding", "--tokens", "hot", "--gradient", "ones", "--indices", "4096", "--dtype", "bf16")
    (result,) = json.loads(run(GRADLINT, *probe, "--device", "cpu", "--json", statuses=(0, 1)))["results"]
    run(GRADLINT, "repro", result["id"], "-o", "repro.py")
    run(sys.executable, "repro.py", statuses=(int(result["status"] != "pass"),))


def audit() -> None:
    Path("train.py").write_text(TRAINING)
    run(GRADLINT, "run", "-o", "audit.json", "train.py", statuses=(1,))
    report = json.loads(Path("audit.json").read_text(encoding="utf-8"))
    found = [result["op"] for result in having(report, "fail", "warn", "error")]
    assert len(found) == 1 and "Wrong" in found[0] and len(having(report, "pass")) >= 5, found
    # The script sets no seed.
    run(GRADLINT, "run", "-o", "again.json", "train.py", statuses=(1,))
    assert "in the initial weights" in run(GRADLINT, "diff", "audit.json", "again.json", statuses=(1,))


def main(home: str, clone: str) -> None:
    package = Path(run(sys.executable, "-c", API).strip()).parent
    assert package.parent.samefile(home), f"gradlint was imported from {package}"
    files = run("git", "-C", f"{clone}/gradlint", "ls-files").splitlines()
    missing = [name for name in files if not (package / name).exists()]
    assert not missing, f"the install lacks {missing}"
    report = scan()
    run(GRADLINT, "report", "--format", "html", "-o", "report.html")
    assert report["results"][0]["id"] in Path("report.html").read_text(encoding="utf-8")
    run(sys.executable, "-m", "gradlint", "selftest", "--device", "cpu")
    for command in (["--version"], ["list"], ["report"], ["explain", "roi_align"], ["probe", "roi_align", "--help"]):
        assert run(GRADLINT, *command)
    run(GRADLINT, "scan", "--no-such-option", statuses=(2,))
    reproduce()
    audit()
    counts = Counter(result["status"] for result in report["results"])
    environment = report["environment"]
    print(f"Python {environment['python']}, torch {environment['torch']}, quick scan {dict(counts)}")
    for reason, count in Counter(result["message"] for result in having(report, "skip")).items():
        print(f"        {count} skipped: {reason}")


if __name__ == "__main__":
    main(*sys.argv[1:])
