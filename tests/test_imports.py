"""The flow is one way: config, cases, workload, run and reference, verdict, report."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import gradlint

PACKAGE = Path(gradlint.__file__).parent
# A part may import only from the rows above its own.
LAYERS = [
    {"errors", "torch_private", "workload"},
    {"dtypes", "files", "results"},
    {"environment", "native", "report"},
    {"fixes", "oracle"},
    {"ops", "trial"},
    {"checking", "probes"},
    {"axes", "faults"},
    {"cases"},
    {"action", "examine", "plan"},
    {"audit", "config", "runner"},
    {"cli"},
    {"__init__", "__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
# A report prints itself, through an import inside the method.
ALLOWED = {("results", "report")}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def sources():
    return [(path.relative_to(PACKAGE).parts[0].removesuffix(".py"), path) for path in PACKAGE.rglob("*.py")]


def test_no_part_imports_from_a_later_one():
    edges = {
        (part, name.split(".")[1]) for part, path in sources() for name in imports(path) if name.startswith("gradlint.")
    }
    known = {(part, other) for part, other in edges - ALLOWED if other in LEVEL and other != part}
    assert {(part, other) for part, other in known if LEVEL[other] >= LEVEL[part]} == set()


def test_private_torch_names_stay_behind_one_module():
    def private(node):
        dotted = ast.unparse(node).split(".") if isinstance(node, ast.Attribute) else []
        return dotted[:1] == ["torch"] and "ops" not in dotted and is_private(dotted)

    def is_private(words):
        return any(word.startswith("_") and not word.endswith("__") for word in words)

    found = {
        str(path.relative_to(PACKAGE))
        for part, path in sources()
        # A workload stands alone, so that a reproducer can print it.
        if part not in ("torch_private", "probes")
        and (
            any(name.startswith("torch.") and is_private(name.split(".")) for name in imports(path))
            or any(map(private, ast.walk(ast.parse(path.read_text(encoding="utf-8")))))
        )
    }
    assert found == set()


@pytest.mark.parametrize("part", ["cli", "config.model", "plan", "probes.catalogue", "report.html", "runner"])
def test_the_parent_process_needs_no_torch(part):
    subprocess.run([sys.executable, "-c", f"import sys, gradlint.{part}; sys.exit('torch' in sys.modules)"], check=True)
