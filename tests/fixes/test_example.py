import re
import runpy
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "hot_tokens.py"


def test_the_patched_model_gets_the_float32_gradients_and_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--steps", "3", "--batch", "4096"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    text = capsys.readouterr().out
    errors = dict(re.findall(r"^((?:embedding|norm)\.\w+) +[\d.]+% +([\d.]+)%$", text, re.MULTILINE))
    assert set(errors) == {"embedding.weight", "norm.weight", "norm.bias"}
    assert max(map(float, errors.values())) < 1
    losses = [float(line.split()[-1]) for line in text.splitlines() if line[:1].isdigit()]
    assert losses[-1] < losses[0]
