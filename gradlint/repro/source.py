"""Prints functions and constants, with all that they use, for a script that stands alone."""

from __future__ import annotations

import ast
import inspect
import math
import symtable
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from textwrap import dedent, indent
from typing import Any

from gradlint.errors import InputError

# Workloads import these inside each function, and a script needs each once.
_HOISTED = {"import torch": "torch", "import torch.nn.functional as F": "F", "import torch.distributed as dist": "dist"}
# A script cannot import gradlint, so it imports these from where gradlint gets them.
_FROM_TORCH = {"TorchDispatchMode": "torch.utils._python_dispatch"}


@dataclass(frozen=True)
class Written:
    """A function that exists only as source, under a name that nothing else in the script has yet."""

    name: str
    source: str
    imports: tuple[str, ...] = ()


def block(head: str, *statements: str) -> str:
    return f"{head}:\n" + indent("\n".join(statements), "    ")


def function(signature: str, *statements: str) -> str:
    return block(f"def {signature}", *statements)


def module_of(value: Any) -> str:
    return module_of(value.func) if isinstance(value, partial) else str(getattr(value, "__module__", None))


def _renamed(own: str, name: str) -> str:
    return own if name == own else f"{own} as {name}"


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for child in table.get_children():
        yield from _global_names(child)


class _Plain(ast.NodeTransformer):
    """Takes out annotations, which name types that the script lacks, and the imports that move to its top."""

    def __init__(self, imports: set[str]) -> None:
        self.imports = imports

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        self.generic_visit(node)
        node.body = node.body or [ast.Pass()]
        return node

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return ast.Assign([node.target], self.visit(node.value), lineno=node.lineno) if node.value else ast.Pass()

    def visit_Import(self, node: ast.Import) -> ast.AST | None:
        if ast.unparse(node) not in _HOISTED:
            return node
        self.imports.add(ast.unparse(node))
        return None

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if node.module == "gradlint.torch_private":
            node.module = _FROM_TORCH[node.names[0].name]
        return node


class _Linked(ast.NodeTransformer):
    """Points each use of a module's globals at what the script calls it."""

    def __init__(self, listing: Listing, scope: Mapping[str, Any]) -> None:
        self.listing, self.scope = listing, scope

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        module = self.scope.get(node.value.id) if isinstance(node.value, ast.Name) else None
        if inspect.ismodule(module) and self.listing.prints(module.__name__):
            return ast.Name(self.listing.name(getattr(module, node.attr), node.attr))
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Name(self.listing.name(self.scope[node.id], node.id)) if node.id in self.scope else node


class Listing:
    """Collects what a script needs. It prints the code of gradlint and of `modules`, and imports any other.

    It gives nothing one of the `reserved` names.
    """

    def __init__(self, modules: Collection[str], reserved: Collection[str]) -> None:
        self.imports = {"import torch"}
        self._modules, self._taken = modules, {*reserved, *_HOISTED.values()}
        self._constants: list[str] = []
        self._definitions: list[str] = []
        # Each value is kept alive here, so that no other object can get its id.
        self._names: dict[tuple[int, str], tuple[str, Any]] = {}

    def prints(self, module: str) -> bool:
        return module.partition(".")[0] == "gradlint" or module in self._modules

    def expression(self, value: Any) -> str:
        """Returns source that rebuilds `value`. Text goes through repr, so it stays text."""
        if isinstance(value, float) and not math.isfinite(value):
            return f"float({str(value)!r})"
        if value is None or type(value) in (bool, int, float, str):
            return repr(value)
        if isinstance(value, tuple | list):
            parts = ", ".join(map(self.expression, value))
            if isinstance(value, list):
                return f"[{parts}]"
            return f"({parts},)" if len(value) == 1 else f"({parts})"
        if isinstance(value, Mapping):
            return "{" + ", ".join(f"{self.expression(k)}: {self.expression(v)}" for k, v in value.items()) + "}"
        if isinstance(value, partial):
            keywords = [f"{name}={self.expression(part)}" for name, part in value.keywords.items()]
            parts = ", ".join([*map(self.expression, (value.func, *value.args)), *keywords])
            return f"{self.name(partial, 'partial')}({parts})" if value.args or keywords else parts
        if type(value).__module__ == "torch" and repr(value).removeprefix("torch.").isidentifier():
            return repr(value)
        if isinstance(value, Written):
            return self.name(value, value.name)
        if inspect.isroutine(value) or inspect.isclass(value):
            return self.name(value, value.__name__)
        raise InputError(f"its workload uses a {type(value).__name__}, which cannot be printed as source")

    def name(self, value: Any, wanted: str) -> str:
        """Returns the script's name for `value`, and defines it if this is its first use."""
        if (id(value), wanted) in self._names:
            return self._names[id(value), wanted][0]
        if inspect.ismodule(value):
            line = f"import {_renamed(value.__name__, wanted)}"
            if line in _HOISTED:
                self.imports.add(line)
                return wanted
        name = wanted
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        self._names[id(value), wanted] = name, value
        if inspect.ismodule(value):
            self.imports.add(f"import {_renamed(value.__name__, name)}")
        elif isinstance(value, Written):
            self.imports.update(value.imports)
            self._definitions.append(value.source)
        elif not (inspect.isroutine(value) or inspect.isclass(value)):
            line = f"{name} = {self.expression(value)}"
            (self._constants if isinstance(value, int | float | str) else self._definitions).append(line)
        elif self.prints(value.__module__ or ""):
            self._definitions.append(self._definition(value, name))
        elif value is getattr(sys.modules.get(value.__module__ or ""), own := value.__name__, ...):
            self.imports.add(f"from {value.__module__} import {_renamed(own, name)}")
        else:
            raise InputError(f"its workload uses {value.__qualname__}, which a script cannot import")
        return name

    def _definition(self, value: Any, name: str) -> str:
        if not value.__qualname__.isidentifier():
            raise InputError(f"its workload uses {value.__qualname__}, and only top-level functions can be printed")
        try:
            tree = _Plain(self.imports).visit(ast.parse(dedent(inspect.getsource(value))))
        except OSError:
            raise InputError(f"the source of {value.__qualname__} is not available") from None
        module = vars(sys.modules[value.__module__])
        used = _global_names(symtable.symtable(ast.unparse(tree), name, "exec"))
        tree = _Linked(self, {key: module[key] for key in used if key in module}).visit(tree)
        tree.body[0].name = name
        return ast.unparse(tree)

    def take_definitions(self) -> list[str]:
        """Returns the definitions added since the last call, each after those that it uses."""
        definitions, self._definitions = self._definitions, []
        return definitions

    def top(self) -> str:
        """Returns the imports and the plain constants."""
        imports = sorted(self.imports, key=lambda line: ("torch" in line, line.startswith("from"), line))
        return "\n\n".join(filter(None, ("\n".join(imports), "\n".join(self._constants))))
