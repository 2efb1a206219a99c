"""With no command, checks each operator against PyTorch, and on a GPU times both."""

import argparse
import atexit
import os
import pkgutil
import subprocess
import sys
import types
from pathlib import Path
from typing import Any

from .dispatch.contexts import enable, report
from .runtime import device


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m flag_gems", description=__doc__)
    summary = "run a script with the kernels on, and print the report at its end"
    command = parser.add_subparsers(dest="command").add_parser("run", help=summary, description=summary)
    command.add_argument("script")
    command.add_argument("args", nargs="*", help="the script's own arguments")
    options = parser.parse_args(sys.argv[1:3])  # the rest are the script's, whatever they look like
    if options.command is None:
        return _demo()
    if not os.path.exists(options.script):
        command.error(f"cannot open {options.script}: there is no such file")
    _run(options.script, sys.argv[3:])
    return 0


def _run(script: str, arguments: list[str]) -> None:
    sys.argv = [script, *arguments]
    if not getattr(sys.flags, "safe_path", False):  # or else Python has put the working directory there
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    main = types.ModuleType("__main__")
    code = _code_of(script, main)
    # For good, unlike under runpy: pickle looks the script's classes up there, also from threads and exit handlers.
    sys.modules["__main__"] = main
    # After the script's threads, its own exit handlers and any traceback.
    atexit.register(lambda: print(f"\n{report()}"))
    enable()
    exec(code, vars(main))


def _code_of(script: str, main: types.ModuleType) -> types.CodeType:
    """Of a file, or of the `__main__.py` in a folder or an archive. `main` learns where it comes from."""
    if finder := pkgutil.get_importer(script):
        spec: Any = finder.find_spec("__main__") or sys.exit(f"cannot find __main__.py in {script}")
        sys.path.insert(0, script)
        main.__spec__, main.__loader__, main.__file__ = spec, spec.loader, spec.origin
        return spec.loader.get_code("__main__")
    main.__file__ = os.path.abspath(script)
    with open(script, "rb") as file:
        return pkgutil.read_code(file) or compile(Path(script).read_bytes(), main.__file__, "exec")


def _demo() -> int:
    if device.switched_off():
        print("FLAG_GEMS_DISABLE is set, so there is nothing to check.", file=sys.stderr)
        return 1
    if device.why_unavailable():
        # Triton chooses between compiling and interpreting when it is imported, which has already happened.
        return subprocess.call([sys.executable, "-m", "flag_gems"], env={**os.environ, "TRITON_INTERPRET": "1"})
    from .demo import run

    return 0 if run() else 1


if __name__ == "__main__":
    sys.exit(main())
