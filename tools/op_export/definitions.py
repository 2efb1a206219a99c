"""The top-level definitions of one Python file: which a function reaches, and how to remove or add some."""

import ast
from collections.abc import Iterable

from . import ExportError


def definitions_in(code: str) -> dict[str, ast.stmt]:
    found: dict[str, ast.stmt] = {}
    for node in ast.parse(code).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            stored = [name for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)]
            found |= dict.fromkeys([name.id for name in stored], node)
    return found


def reached(definitions: dict[str, ast.stmt], roots: Iterable[str]) -> set[str]:
    """These names, and all that their definitions mention, at any remove."""
    seen, waiting = set(), list(roots)
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            if name in definitions:
                waiting += [node.id for node in ast.walk(definitions[name]) if isinstance(node, ast.Name)]
    return seen


def without(code: str, nodes: Iterable[ast.stmt]) -> str:
    """Their decorators and the comments above them go too."""
    lines, dropped = code.splitlines(keepends=True), set()
    for node in nodes:
        first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
        while first and lines[first - 1].startswith("#"):
            first -= 1
        dropped |= set(range(first, node.end_lineno or 0))
    return "".join(line for number, line in enumerate(lines) if number not in dropped)


def extended(code: str, addition: str, path: str) -> str:
    """`addition` has no licence header. What the file has already is left out, and isort must then lift the imports."""
    present, added = definitions_in(code), definitions_in(addition)
    repeated = {name: node for name, node in added.items() if name in present}
    if clashes := [name for name, node in repeated.items() if ast.dump(node) != ast.dump(present[name])]:
        raise ExportError(f"{path} already has another {', '.join(clashes)}")
    tree = ast.parse(addition)
    docstring = tree.body[:1] if ast.get_docstring(tree) else []
    return f"{code}\n\n{without(addition, [*docstring, *repeated.values()])}"
