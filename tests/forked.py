"""Runs a program as `python` would, in a copy of a process that has imported only torch. That saves two seconds each.

The program's exit handlers don't run, and neither does coverage.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from unittest import mock

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch"])


def run(arguments, env, cwd, timeout):
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        os.environ.pop("COVERAGE_PROCESS_CONFIG", None)  # the first call starts the process that is copied
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = _context.Process(target=_become, args=(list(map(str, arguments)), env, cwd, outputs))
        process.start()
        process.join(timeout)
        process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, *map(Path.read_text, outputs))


def _become(arguments, env, cwd, outputs):
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    del sys.modules["tests"]  # a copy of the project has its own
    if arguments[0] == "-c":
        (script := outputs[0].with_name("script.py")).write_text(arguments[1])
        arguments = [str(script), *arguments[2:]]
    is_module = arguments[0] == "-m"
    own = [cwd if is_module else Path(arguments[0]).parent, *env.get("PYTHONPATH", "").split(os.pathsep)]
    installed = [path for path in sys.path if path.startswith(sysconfig.get_path("stdlib")) or "-packages" in path]
    sys.path[:], sys.argv = [*map(os.path.abspath, own), *installed], arguments[is_module:]
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
