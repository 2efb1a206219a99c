"""Reads a package's source, and follows a name through its imports to where it is defined."""

import ast
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .folding import folded
from .scopes import bound_names

DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign)
RUNTIME = "flag_gems.runtime."
UPSTREAM_HAS = ("flag_gems.runtime.torch_device_fn", "flag_gems.utils.libentry")


class ExportError(Exception):
    """The message says why the operator cannot be exported."""


@dataclass(eq=False, repr=False)
class Module:
    name: str
    path: Path
    lines: list[bytes]  # the syntax tree counts columns in bytes
    tree: ast.Module
    definitions: dict[str, list[ast.stmt]] = field(default_factory=dict)
    imports: dict[str, tuple[str, ast.alias]] = field(default_factory=dict)  # from where ("" for `import x`), and what

    def error(self, node: ast.stmt | ast.expr, problem: str) -> ExportError:
        return ExportError(f"{self.path}:{node.lineno}: {problem}")


class Symbol(NamedTuple):
    module: Module
    name: str


class Import(NamedTuple):
    """Something from outside the package."""

    name: str
    line: str
    library: str


class Package:
    """With several folders, those packages as one. A definition in `substitutes` replaces the runtime's of its name."""

    def __init__(self, *folders: Path, substitutes: Sequence[str] = ()) -> None:
        self._folders = {folder.name: folder for folder in folders}
        self._modules: dict[str, Module] = {}
        self._substitutes = {name: module for module in map(self.module, substitutes) for name in module.definitions}

    def module(self, name: str) -> Module:
        if name not in self._modules:
            path = self._path(name)
            if path is None:
                raise ExportError(f"there is no module {name}")
            self._modules[name] = _parse(name, path)
        return self._modules[name]

    def resolve(self, module: Module, name: str) -> Symbol | Module | Import | None:
        """None for a builtin."""
        if name in module.definitions:
            return Symbol(self._substitutes.get(name, module) if module.name.startswith(RUNTIME) else module, name)
        if name not in module.imports:
            return None
        source, alias = module.imports[name]
        dotted = f"{source}.{alias.name}".lstrip(".")
        library = dotted.partition(".")[0]
        if library not in self._folders or dotted in UPSTREAM_HAS:
            return Import(name, f"from {source} " * bool(source) + f"import {ast.unparse(alias)}", library)
        if self._path(dotted):
            return self.module(dotted)
        return self.resolve(self.module(source), alias.name)

    def is_substitute(self, symbol: Symbol) -> bool:
        return self._substitutes.get(symbol.name) is symbol.module

    def _path(self, name: str) -> Path | None:
        stem = self._folders[name.partition(".")[0]].parent.joinpath(*name.split("."))
        return next((path for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file()), None)


def _parse(name: str, path: Path) -> Module:
    source = folded(path.read_text(encoding="utf-8-sig"))
    module = Module(name, path, source.encode().splitlines(keepends=True), ast.parse(source, path))
    parent = name if path.stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(module.tree):
        if isinstance(node, ast.Global):
            raise module.error(node, "`global` cannot be exported")
        if isinstance(node, ast.ImportFrom) and (node.level or node in module.tree.body):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
            module.imports |= {alias.asname or alias.name: (origin, alias) for alias in node.names}
    for node in module.tree.body:
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if isinstance(node, ast.Import):
            module.imports |= {alias.asname or alias.name.partition(".")[0]: ("", alias) for alias in node.names}
        elif isinstance(node, DEFINITIONS) and (names := bound_names([node])):
            for defined in names:
                module.definitions.setdefault(defined, []).append(node)
        elif not (is_docstring or isinstance(node, ast.ImportFrom)):
            raise module.error(node, "only imports and definitions can be exported from a module's top level")
    return module
