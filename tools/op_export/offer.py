"""What is sent for an operator: its file in upstream/, or else its plain file in the package."""

import ast
import difflib
import inspect
import re
from pathlib import Path
from typing import NamedTuple

from flag_gems import samples
from flag_gems.registry import NAMES, PUBLIC, SPARSE
from flag_gems.runtime.compat import dispatcher
from flag_gems.sample_calls import entry_of

from . import ExportError
from .definitions import definitions_in, reached
from .formatting import LICENCE, formatted

FOLDER = Path(__file__).resolve().parents[2] / "upstream"
UPSTREAM_HAS = "from ..runtime import torch_device_fn", "from ..utils import libentry"


class Offer(NamedTuple):
    name: str  # of the file, and of its first operator
    code: str  # as it is sent
    overloads: dict[str, list[str]]  # of each operator in it
    reason: str  # to merge it, if one is written down
    tests: str  # of that reason

    def summary(self, name: str) -> str:
        function = definitions_in(self.code)[name]
        docstring = ast.get_docstring(function) if isinstance(function, ast.FunctionDef) else None
        return " ".join((docstring or name).partition("\n\n")[0].split())


def offer_of(name: str) -> Offer:
    if name not in NAMES:
        nearest = difflib.get_close_matches(name, NAMES, n=1, cutoff=0)[0]
        raise ExportError(f"there is no operator {name!r}; the nearest is {nearest!r}")
    if PUBLIC[name].keys == SPARSE:
        raise ExportError(
            f"upstream's registry names no dispatch key, so our sparse {name} would replace the dense one"
        )
    written = {path.stem: path.read_text(encoding="utf-8-sig") for path in sorted(FOLDER.glob("*.py"))}
    stem = next((stem for stem, code in written.items() if name in definitions_in(code)), name)
    code = written.get(stem) or _plain_file(name)
    companion = FOLDER / "tests" / f"test_{stem}.py"
    tests = companion.read_text(encoding="utf-8-sig") if companion.exists() else ""
    overloads = {
        operator: _overloads_of(operator, function)
        for operator, function in definitions_in(code).items()
        if operator in NAMES and isinstance(function, ast.FunctionDef)
    }
    if name not in overloads:
        raise ExportError(f"upstream/{stem}.py has no function {name}")
    return Offer(stem, code, overloads, ast.get_docstring(ast.parse(tests)) or "", tests)


def _plain_file(name: str) -> str:
    advice = (
        f"Write upstream/{name}.py, with a function {name} that launches its own kernels. "
        "Start from a copy of upstream/index_select.py, or of the operator as it was before it had a planner"
    )
    if PUBLIC[name].is_planned:
        raise ExportError(f"{name} has a planner, which upstream cannot run. {advice}")
    code = Path(inspect.getfile(PUBLIC[name].function)).read_text(encoding="utf-8-sig")
    for node in ast.walk(ast.parse(code)):
        if re.match(r"(from|import) (\.|flag_gems)", line := ast.unparse(node)) and isinstance(node, ast.stmt):
            if line not in UPSTREAM_HAS:
                raise ExportError(f"{name} needs `{line}`, which upstream lacks. Do without it, or else: {advice}")
            code = code.replace(line, line.replace("..", "flag_gems."))
    # Upstream has no use for notes to our checkers, and its older Tritons lack `tl.tuple`.
    code = re.sub(r"  # (type:|noqa: RUF|pragma:).*|(?:(?<=\w):| ->) tl\.(?:tensor|tuple)\b(?! \|)", "", code)
    return formatted(f"{LICENCE}\n{code}")


def _overloads_of(name: str, function: ast.FunctionDef) -> list[str]:
    """Those that it takes."""
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    outs = {overload: dispatcher.out_names(dispatcher.overload_named(overload)) for overload in PUBLIC[name].overloads}
    return [overload for overload, names in outs.items() if parameters.issuperset(names)]


def sample_code(name: str) -> str:
    """The operator's entry in the table of samples, with its helpers, and without annotations."""
    source = inspect.getsource(samples)
    definitions = definitions_in(source)
    for function in (node for node in definitions.values() if isinstance(node, ast.FunctionDef)):
        function.decorator_list, function.returns = [], None
        for parameter in (node for node in ast.walk(function.args) if isinstance(node, ast.arg)):
            parameter.annotation = None
    needed = reached(definitions, [entry_of(name).__name__])
    imports = [node for node in ast.parse(source).body if isinstance(node, ast.Import | ast.ImportFrom)]
    kept = dict.fromkeys([*imports, *[node for defined, node in definitions.items() if defined in needed]])
    return "\n".join(map(ast.unparse, kept))
