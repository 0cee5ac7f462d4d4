"""Times a sweep of each of a few functions, in a process of its own, against `python -c "import torch"`.

python benchmarks/sweep.py
"""

import subprocess
import sys
import time

SWEEP = """
import torch, gradlint
import torch.nn.functional as F
def leaf(*shape): return torch.randn(shape, requires_grad=True)
print(len(gradlint.check({}, sweep=True).results))
"""
EXAMPLES = {
    "swiglu, 16 × 128": "lambda gate, up: F.silu(gate) * up, leaf(16, 128), leaf(16, 128)",
    "RMS norm, 16 × 128": "lambda x, w: x * (x.square().mean(-1, True) + 1e-6).rsqrt() * w, leaf(16, 128), leaf(128)",
    "cross entropy, 12 × 100": "F.cross_entropy, leaf(12, 100), torch.randint(100, (12,))",
    "RMS norm, 2,048 × 4,096": "torch.nn.RMSNorm(4096), leaf(2048, 4096)",
    "transformer layer, 8 × 128 × 256": "torch.nn.TransformerEncoderLayer(256, 4, 512, 0.0), leaf(8, 128, 256)",
}


def timed(source: str) -> tuple[float, str]:
    started = time.perf_counter()
    printed = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True).stdout
    return time.perf_counter() - started, printed.strip()


def main() -> None:
    unit = min(timed("import torch")[0] for _ in range(3))
    print(f"| function | cases | seconds | times the import, of {unit:.2f} s |\n|---|--:|--:|--:|")
    for name, arguments in EXAMPLES.items():
        seconds, cases = timed(SWEEP.format(arguments))
        print(f"| {name} | {cases} | {seconds:.1f} | {seconds / unit:.1f} |", flush=True)


if __name__ == "__main__":
    main()
