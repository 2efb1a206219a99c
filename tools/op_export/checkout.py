"""A checkout of upstream: where it keeps an operator, and the edits that register a new one."""

import ast
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from .formatting import formatted
from .package import ExportError

OPS, PACKAGE, CATALOGUE = "src/flag_gems/ops/__init__.py", "src/flag_gems/__init__.py", "conf/operators.yaml"


class Checkout:
    def __init__(self, root: Path) -> None:
        self.root = root
        if missing := [path for path in (OPS, PACKAGE, CATALOGUE) if not (root / path).is_file()]:
            raise ExportError(f"{root} is no checkout of FlagGems: it lacks {missing[0]}")
        status = subprocess.run(["git", "status", "--porcelain"], cwd=root, capture_output=True, text=True)
        if status.returncode:
            raise ExportError(f"git cannot read {root}: {status.stderr.strip()}")
        if status.stdout:
            raise ExportError(f"{root} has uncommitted changes; commit or stash them:\n{status.stdout.rstrip()}")

    def read(self, path: str) -> str:
        return (self.root / path).read_text(encoding="utf-8-sig")

    def file_of(self, name: str) -> str | None:
        """None if upstream lacks the operator."""
        for node in ast.parse(self.read(OPS), OPS).body:
            if isinstance(node, ast.ImportFrom) and name in [alias.asname or alias.name for alias in node.names]:
                return f"src/flag_gems/ops/{(node.module or '').removeprefix('flag_gems.ops.').replace('.', '/')}.py"
        return None

    def newest_release(self) -> str | None:
        found = re.findall(r"- \w+: '(\d+\.\d+)'", self.read(CATALOGUE))
        return max(found, key=lambda release: [*map(int, release.split("."))], default=None)

    def registering(self, name: str, overloads: Sequence[str], entry: str) -> dict[str, str]:
        """The three registry files, with the operator in alphabetical place."""
        package = self.read(PACKAGE)
        for overload in overloads:
            if taken := re.search(rf'\(\s*"{re.escape(overload)}",\s*(\w+)', package):
                raise ExportError(f"upstream already registers {overload}, under the name {taken[1]}")
            package = _with_item(package, "_FULL_CONFIG", overload, f'("{overload}", {name})')
        ops = _with_item(self.read(OPS), "__all__", name, f'"{name}"')
        ops = re.sub(r"(?m)^(?=from |__all__)", f"from flag_gems.ops.{name} import {name}\n", ops, count=1)
        catalogue = self.read(CATALOGUE).rstrip("\n") + "\n"
        starts = {found[1]: found.start() for found in re.finditer(r"(?m)^  - id: (\S+)", catalogue)}
        place = _place_among(starts, name, len(catalogue))
        catalogue = f"{catalogue[:place]}{entry}\n{catalogue[place:]}"
        return {OPS: formatted(ops), PACKAGE: package, CATALOGUE: catalogue}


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
