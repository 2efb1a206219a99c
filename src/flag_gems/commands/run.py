"""Runs a script or a module as Python would, with the kernels on, and prints the report when the process ends."""

import atexit
import os
import pkgutil
import sys
import types
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..dispatch.contexts import enable, report


class MissingProgramError(Exception):
    pass


def run(program: str, arguments: list[str], is_module: bool) -> None:
    main = types.ModuleType("__main__")
    sys.argv = ["-m" if is_module else program, *arguments]
    enable()  # already, since finding a module imports its package
    code = _code_of_module(program, main) if is_module else _code_of_script(program, main)
    # For good, unlike under runpy: pickle looks the script's classes up there, also from threads and exit handlers.
    sys.modules["__main__"] = main
    # After the script's threads, its own exit handlers and any traceback.
    atexit.register(lambda: print(f"\n{report()}"))
    exec(code, vars(main))


def _code_of_module(name: str, main: types.ModuleType) -> types.CodeType:
    """Of a module, or of a package's `__main__`."""
    try:
        spec = find_spec(name) if name and not name.startswith(".") else None
    except ModuleNotFoundError as error:
        if not name.startswith(f"{error.name}.") and name != error.name:  # the package itself imports what is missing
            raise
        spec = None
    if spec is None:
        raise MissingProgramError(f"there is no module named {name!r}")
    if spec.submodule_search_locations is not None:
        return _code_of_module(f"{name}.__main__", main)
    sys.argv[0] = spec.origin or name
    return _code_of_spec(spec, main)


def _code_of_script(script: str, main: types.ModuleType) -> types.CodeType:
    """Of a file, or of the `__main__.py` in a folder or an archive."""
    if not os.path.exists(script):
        raise MissingProgramError(f"cannot open {script}: there is no such file")
    if not getattr(sys.flags, "safe_path", False):  # or else Python has put the working directory there
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    if finder := pkgutil.get_importer(script):
        if not (spec := finder.find_spec("__main__")):
            raise MissingProgramError(f"cannot find __main__.py in {script}")
        sys.path.insert(0, script)
        return _code_of_spec(spec, main)
    main.__file__ = os.path.abspath(script)
    with open(script, "rb") as file:
        return pkgutil.read_code(file) or compile(Path(script).read_bytes(), main.__file__, "exec")


def _code_of_spec(spec: Any, main: types.ModuleType) -> types.CodeType:
    """`main` learns where it comes from."""
    main.__spec__, main.__loader__, main.__file__, main.__package__ = spec, spec.loader, spec.origin, spec.parent
    if not (code := spec.loader.get_code(spec.name)):
        raise MissingProgramError(f"{spec.name} has no Python code to run")
    return code
