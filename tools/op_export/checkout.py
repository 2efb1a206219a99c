"""A checkout of upstream: the edits that register a new operator, or put one in the place of upstream's."""

import ast
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from . import ExportError
from .definitions import definitions_in, extended, reached, without
from .formatting import LICENCE, formatted

OPS, PACKAGE, CATALOGUE = "src/flag_gems/ops/__init__.py", "src/flag_gems/__init__.py", "conf/operators.yaml"


class Checkout:
    """Edits are only gathered, in `edited`."""

    def __init__(self, root: Path) -> None:
        self.root, self.edited = root, dict[str, str]()
        if missing := [path for path in (OPS, PACKAGE, CATALOGUE) if not (root / path).is_file()]:
            raise ExportError(f"{root} is no checkout of FlagGems: it lacks {missing[0]}")
        status = self._git("status", "--porcelain")
        if status.returncode:
            raise ExportError(f"git cannot read {root}: {status.stderr.strip()}")
        if status.stdout:
            raise ExportError(f"{root} has uncommitted changes; commit or stash them:\n{status.stdout.rstrip()}")

    def _git(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(["git", *arguments], cwd=self.root, capture_output=True, encoding="utf-8")

    def read(self, path: str) -> str:
        """Empty if there is no such file."""
        file = self.root / path
        return self.edited.get(path, file.read_text(encoding="utf-8-sig") if file.exists() else "")

    def add(self, path: str, code: str) -> None:
        """As a new file, or after what the file has."""
        if present := self.read(path):
            code = formatted(extended(present, code.removeprefix(LICENCE), path))
        self.edited[path] = code

    def file_of(self, name: str) -> str | None:
        """None if upstream lacks the operator."""
        for node in ast.parse(self.read(OPS), OPS).body:
            if isinstance(node, ast.ImportFrom) and name in [alias.asname or alias.name for alias in node.names]:
                return f"src/flag_gems/ops/{(node.module or '').removeprefix('flag_gems.ops.').replace('.', '/')}.py"
        return None

    def newest_release(self) -> str | None:
        found = re.findall(r"- \w+: '(\d+\.\d+)'", self.read(CATALOGUE))
        return max(found, key=lambda release: [*map(int, release.split("."))], default=None)

    def register(self, name: str, module: str, overloads: Sequence[str], entry: str) -> None:
        """In the three registry files, each in alphabetical place."""
        package = self.read(PACKAGE)
        for overload in overloads:
            if taken := re.search(rf'\(\s*"{re.escape(overload)}",\s*(\w+)', package):
                raise ExportError(f"upstream already registers {overload}, under the name {taken[1]}")
            package = _with_item(package, "_FULL_CONFIG", overload, f'("{overload}", {name})')
        catalogue = self.read(CATALOGUE).rstrip("\n") + "\n"
        starts = {found[1]: found.start() for found in re.finditer(r"(?m)^  - id: (\S+)", catalogue)}
        place = _place_among(starts, name, len(catalogue))
        self.edited |= {PACKAGE: package, CATALOGUE: f"{catalogue[:place]}{entry}\n{catalogue[place:]}"}
        self.edited[OPS] = _importing(_with_item(self.read(OPS), "__all__", name, f'"{name}"'), name, module)

    def retire(self, name: str, path: str, module: str) -> None:
        """Removes upstream's function from `path`, with all that it alone used. Its users get that of `module`."""
        code, imported = self.read(path), self._imported_from(path)
        others = {defined: node for defined, node in definitions_in(code).items() if defined != name}
        if name not in definitions_in(code):
            raise ExportError(f"upstream's {name} is not defined at the top level of {path}")
        own = reached(definitions_in(code), [name])
        needed = reached(others, (others.keys() - own) | (imported & others.keys()))
        code = without(
            code, [node for defined, node in definitions_in(code).items() if defined == name or defined in own - needed]
        )
        if Path(path).stem == module:
            self.edited[path] = code if definitions_in(code) else ""
            return
        is_passed_on = name in self._imported_from(path, f":!{OPS}")
        line = f"from flag_gems.ops.{module} import {name}{'  # noqa: F401' * is_passed_on}"
        self.edited[path] = formatted(f"{code}\n{line}\n")
        self.edited[OPS] = _importing(self.read(OPS), name, module)

    def _imported_from(self, path: str, *excluded: str) -> set[str]:
        """The names that other files import from this one."""
        module = f"ops.{Path(path).stem}"
        users = self._git("grep", "-lF", f"{module} import", "--", "*.py", *excluded).stdout.splitlines()
        imports = [
            node for user in users for node in ast.walk(ast.parse(self.read(user))) if isinstance(node, ast.ImportFrom)
        ]
        return {alias.name for node in imports if (node.module or "").endswith(module) for alias in node.names}


def _importing(code: str, name: str, module: str) -> str:
    """The package's `__init__`, with `name` taken from `module` and from nowhere else."""
    imports = [node for node in ast.parse(code).body if isinstance(node, ast.ImportFrom)]
    earlier = [node for node in imports if name in [alias.name for alias in node.names]]
    lines = [f"from flag_gems.ops.{module} import {name}"]
    lines += [
        f"from {node.module} import {ast.unparse(alias)}"
        for node in earlier
        for alias in node.names
        if alias.name != name
    ]
    return formatted("\n".join([without(code, earlier), *lines, ""]))


def _place_among(places: dict[str, int], key: str, end: int) -> int:
    """That of the next key in the alphabet, so that a few that are out of order do no harm."""
    later = [other for other in places if other > key]
    return places[min(later)] if later else end


def _with_item(code: str, variable: str, key: str, item: str) -> str:
    """Adds a line to a list or tuple that has a line for each string, or for each row that starts with one."""
    assignments = [node for node in ast.parse(code).body if isinstance(node, ast.Assign)]
    found = next((node.value for node in assignments if ast.unparse(node.targets[0]) == variable), None)
    if not isinstance(found, ast.List | ast.Tuple) or found.end_lineno in (None, found.lineno):
        raise ExportError(f"upstream's {variable} is no longer a list with a line for each item")
    places = {
        ast.unparse(row.elts[0] if isinstance(row, ast.Tuple) else row).strip("'"): row.lineno for row in found.elts
    }
    lines = code.splitlines(keepends=True)
    lines.insert(_place_among(places, key, found.end_lineno or 0) - 1, f"    {item},\n")
    return "".join(lines)
