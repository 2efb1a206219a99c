"""Copies a function, and every definition that it reaches by name, into one module. Comments come along."""

import ast
import graphlib
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set

from .folding import DROPPED
from .package import RUNTIME, Import, Module, Package, Symbol
from .scopes import global_uses


class Bundle:
    def __init__(self, package: Package, entry: Symbol) -> None:
        self._package, self._entry = package, entry
        self.imports: set[Import] = set()
        self._builtins: set[str] = set()
        # For each statement that is needed: where it names a symbol.
        self._mentions: dict[ast.stmt, list[tuple[ast.expr, Symbol]]] = {}
        # For each symbol that is needed: the names that would be misread at some place where it is used.
        self._unusable: dict[Symbol, set[str]] = {}
        self._qualified: set[Symbol] = set()  # those used as `module.name`
        self._needs: dict[Module, dict[Module, None]] = defaultdict(dict)
        self._visit(entry)

    def statements(self) -> Iterator[tuple[Module, ast.stmt]]:
        """In an order in which they can run."""
        for module in graphlib.TopologicalSorter(self._needs).static_order():
            yield from ((module, node) for node in module.tree.body if node in self._mentions)

    def import_lines(self) -> str:
        return "".join(sorted({f"{found.line}\n" for found in self.imports}))

    def code(self, with_headings: bool = True, reserved: Set[str] = frozenset()) -> str:
        """All but the imports. A heading is the docstring of the module from which the next definitions come."""
        names, parts = self._choose_names(reserved), []
        previous: Module | None = None
        for module, node in self.statements():
            is_new = module is not previous
            if is_new and with_headings and (docstring := ast.get_docstring(module.tree)):
                lines = [part for line in docstring.splitlines() for part in textwrap.wrap(line, 118) or [""]]
                parts.append("\n\n" + "".join(f"# {line}".rstrip() + "\n" for line in lines))
            is_apart = is_new or isinstance(node, ast.FunctionDef | ast.ClassDef)
            parts.append("\n\n" * is_apart + self._rewritten(module, node, names))
            previous = module
        return "".join(parts)

    def _visit(self, symbol: Symbol) -> None:
        if symbol in self._unusable:
            return
        self._unusable[symbol], module = set(), symbol.module
        needs = self._needs[module]
        for statement in module.definitions[symbol.name]:
            if statement in self._mentions:
                continue
            mentions = self._mentions[statement] = []
            imported_late = {alias.asname or alias.name for node in _late_imports(statement) for alias in node.names}
            for name, attribute, hidden in global_uses(statement):
                place: ast.expr = name
                found = self._package.resolve(module, name.id)
                if isinstance(found, Module):
                    found = self._package.resolve(found, attribute.attr) if attribute else None
                    if not (attribute and isinstance(found, Symbol)):
                        raise module.error(name, f"the module {name.id} may be used only as {name.id}.definition")
                    place = attribute
                    self._qualified.add(found)
                if isinstance(found, Symbol):
                    self._visit(found)
                    self._unusable[found] |= hidden
                    mentions.append((place, found))
                    # The runtime's functions and their substitutes call one another.
                    is_mutual = module.name.startswith(RUNTIME) and self._package.is_substitute(found)
                    is_late = name.id in imported_late or (is_mutual and isinstance(statement, ast.FunctionDef))
                    if found.module is not module and not is_late:
                        needs[found.module] = None
                elif isinstance(found, Import):
                    if any(other.name == found.name and other != found for other in self.imports):
                        raise module.error(name, f"another module imports something else as {found.name}")
                    self.imports.add(found)
                else:
                    self._builtins.add(name.id)

    def _choose_names(self, reserved: Set[str]) -> dict[Symbol, str]:
        """A name stays unless it is reserved, or would be ambiguous. It then gains its module's."""
        uses = Counter(symbol.name for symbol in self._unusable)
        names = {self._entry: self._entry.name}
        taken = {self._entry.name, *reserved, *self._builtins, *[found.name for found in self.imports]}
        for symbol, unusable in self._unusable.items():
            if symbol in names:
                continue
            name = symbol.name
            if uses[name] > 1 or symbol in self._qualified or name in taken | unusable:
                name = _prefixed(symbol.module.path.stem, name)
            while name in taken | unusable:
                name += "_"
            names[symbol] = name
            taken.add(name)
        return names

    def _rewritten(self, module: Module, node: ast.stmt, names: dict[Symbol, str]) -> str:
        lines = dict(enumerate(module.lines, 1))
        for place, symbol in sorted(self._mentions[node], key=lambda mention: -mention[0].col_offset):
            line, old = lines[place.lineno], ast.unparse(place)
            if old != names[symbol]:
                if line[place.col_offset : place.end_col_offset] != old.encode():
                    raise module.error(place, f"cannot rename {old} here; assign it to a local name first")
                lines[place.lineno] = line[: place.col_offset] + names[symbol].encode() + line[place.end_col_offset :]
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            renamed = rf"\1 {names[Symbol(module, node.name)]}".encode()
            lines[node.lineno] = re.sub(rb"^(def|class) \w+", renamed, lines[node.lineno])
        dropped = {number for late in _late_imports(node) for number in _line_numbers(late)}
        kept = [lines[number] for number in lines_of(node, module.lines) if number not in dropped]
        return b"".join(line for line in kept if line != DROPPED).decode().rstrip("\n") + "\n"


def lines_of(node: ast.stmt, lines: Sequence[bytes]) -> range:
    """The numbers of a definition's lines, with its decorators and the comments above it."""
    first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
    while first > 1 and lines[first - 2].startswith(b"#"):
        first -= 1
    return range(first, _line_numbers(node).stop)


def _late_imports(statement: ast.stmt) -> list[ast.ImportFrom]:
    """Imports from the package inside a function."""
    return [node for node in ast.walk(statement) if isinstance(node, ast.ImportFrom) and node.level]


def _line_numbers(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _prefixed(prefix: str, name: str) -> str:
    bare = name.lstrip("_")
    if bare.isupper():
        prefix = f"{prefix.upper()}_"
    else:
        prefix = prefix.title().replace("_", "") if bare[0].isupper() else f"{prefix}_"
    return name.removesuffix(bare) + prefix + bare
