"""Puts an operator in place of upstream's, in a file that keeps everything else."""

import ast
import re

from .bundle import Bundle, lines_of
from .formatting import for_upstream, formatted, without_unused_imports
from .package import DEFINITIONS, ExportError
from .scopes import bound_names


def replaced(source: str, name: str, operator: Bundle) -> str:
    body, lines = ast.parse(source).body, source.splitlines(keepends=True)
    old = next((node for node in body if isinstance(node, ast.FunctionDef) and node.name == name), None)
    if old is None:
        raise ExportError(f"upstream's {name} is no function at the top level of its file")
    kept = [node for node in body if node is not old]
    imports = [node for node in kept if isinstance(node, ast.Import | ast.ImportFrom)]
    start = min([old.lineno, *[line.lineno for line in old.decorator_list]]) - 1
    lines[start : old.end_lineno] = [_new_definitions(operator, name, kept)]
    # Among the first imports, which isort then merges with these.
    lines.insert(min(start, imports[0].lineno - 1) if imports else start, _new_imports(operator, imports, kept))
    return formatted(without_unused_imports("".join(lines)))


def left_unused(before: str, after: str) -> list[str]:
    """Functions that only the replaced one named."""
    functions = [node.name for node in ast.parse(before).body if isinstance(node, ast.FunctionDef)]
    return [name for name in functions if _mentions(after, name) == 1 < _mentions(before, name) and name[0] == "_"]


def _mentions(code: str, name: str) -> int:
    return len(re.findall(rf"\b{name}\b", code))


def _new_definitions(operator: Bundle, name: str, kept: list[ast.stmt]) -> str:
    """What the file has already is left out. A helper whose name it uses for something else is renamed."""
    present, taken, reserved = set(map(ast.dump, kept)), bound_names(kept), set[str]()
    while True:
        code = for_upstream(operator.code(reserved=reserved, with_headings=False))
        body = ast.parse(code).body
        clashes = bound_names([node for node in body if ast.dump(node) not in present]) & taken - {name}
        if not clashes:
            break
        reserved |= clashes
    lines = code.encode().splitlines(keepends=True)
    dropped = {number for node in body if ast.dump(node) in present for number in lines_of(node, lines)}
    return b"".join(line for number, line in enumerate(lines, 1) if number not in dropped).decode()


def _new_imports(operator: Bundle, imports: list[ast.Import | ast.ImportFrom], kept: list[ast.stmt]) -> str:
    defined = bound_names([node for node in kept if isinstance(node, DEFINITIONS)])
    if clashes := sorted(defined.intersection(found.name for found in operator.imports)):
        raise ExportError(f"upstream's file defines {', '.join(clashes)}, which this operator imports")
    imported = bound_names(imports)
    return "".join(sorted(f"{found.line}\n" for found in operator.imports if found.name not in imported))
