"""Imports go one way: no file and no folder is part of a cycle, even through an import inside a function."""

import ast
import graphlib
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import gradlint

PACKAGE = Path(gradlint.__file__).parent
MODULES = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}
# A part may import only from the rows above its own.
LAYERS = [
    {"errors", "torch_private"},
    {"dtypes", "files", "results"},
    {"device"},
    {"native", "report"},
    {"call"},
    {"op_rules"},
    {"oracle"},
    {"fixes"},
    {"ops"},
    {"probes"},
    {"faults"},
    {"scan"},
    {"repro", "checking"},
    {"audit"},
    {"cli", "pytest_plugin"},
    {"__init__", "__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def sources():
    return [(module[0], path) for module, path in MODULES.items()]


def edges():
    """Yields each module of the package with each one that it imports."""
    for module, path in MODULES.items():
        for name in imports(path):
            package, *parts = name.split(".")
            homes = (tuple(parts), (*parts, "__init__"), tuple(parts[:-1]), (*parts[:-1], "__init__"))
            if package == "gradlint" and parts:
                yield module, next(home for home in homes if home in MODULES)


def test_no_part_imports_from_a_later_one():
    between = {(ours[0], theirs[0]) for ours, theirs in edges() if ours[0] != theirs[0]}
    assert {(ours, theirs) for ours, theirs in between if LEVEL[theirs] >= LEVEL[ours]} == set()


@pytest.mark.parametrize("depth", [2, 3, 4])
def test_no_folder_or_file_is_in_a_cycle(depth):
    graph = defaultdict(set)
    for ours, theirs in edges():
        if ours[:depth] != theirs[:depth]:
            graph[ours[:depth]].add(theirs[:depth])
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 100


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


@pytest.mark.parametrize(
    "part", ["cli", "scan.api", "probes.catalogue", "report.formats.html", "repro.script", "pytest_plugin.hooks"]
)
def test_the_parent_process_needs_no_torch(part):
    subprocess.run([sys.executable, "-c", f"import sys, gradlint.{part}; sys.exit('torch' in sys.modules)"], check=True)
