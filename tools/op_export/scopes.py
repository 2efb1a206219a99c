"""Finds the names in a statement that refer to its module's globals."""

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple

Names = frozenset[str]

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Use(NamedTuple):
    name: ast.Name
    attribute: ast.Attribute | None  # the `name.attribute` that it starts, if any
    hidden: Names  # what is local at this place


def global_uses(node: ast.AST, local: Names = frozenset(), members: Names | None = None) -> Iterator[Use]:
    """`members` are the names so far of the class in whose body the node stands. Its methods do not see them."""
    name = node.value if isinstance(node, ast.Attribute) else node
    if isinstance(name, ast.Name):
        hidden = local | (members or frozenset())
        is_member = members is not None and isinstance(name.ctx, ast.Store)
        if name.id not in hidden and not is_member:
            yield Use(name, node if isinstance(node, ast.Attribute) else None, hidden)
        return
    outside, inside = _parts(node)
    for child in outside:
        yield from global_uses(child, local, members)
    if isinstance(node, ast.ClassDef):
        members = frozenset()
        for child in inside:
            yield from global_uses(child, local, members)
            if not (isinstance(child, ast.AnnAssign) and child.value is None):
                members |= bound_names([child])
        return
    if isinstance(node, FUNCTIONS):
        local |= {child.arg for child in ast.iter_child_nodes(node.args) if isinstance(child, ast.arg)}
    local |= bound_names(inside)
    for child in inside:
        yield from global_uses(child, local)


def bound_names(nodes: Iterable[ast.AST]) -> Names:
    """What these nodes assign in their own scope. Relative imports are left out, since bundling removes them."""
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler | ast.MatchAs) and node.name:
            names.add(node.name)
        if isinstance(node, COMPREHENSIONS):
            names |= {child.target.id for child in ast.walk(node) if isinstance(child, ast.NamedExpr)}
        elif not (isinstance(node, ast.ImportFrom) and node.level):
            names |= bound_names(_parts(node)[0])
    return frozenset(names)


def _parts(node: ast.AST) -> tuple[list[ast.AST], list[ast.AST]]:
    """The children that run in the surrounding scope, and those that run in a scope of the node's own."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, COMPREHENSIONS):
        first = node.generators[0]
        return [first.iter], [first.target, *first.ifs, *[child for child in children if child is not first]]
    if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        body: list[ast.AST] = [node.body] if isinstance(node, ast.Lambda) else [*node.body]
        return [child for child in children if child not in body], body
    return children, []
