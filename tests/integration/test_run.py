"""python -m flag_gems run"""

import os

import pytest

from ..accuracy_utils import DEVICE, ROOT, run_python

SCRIPT = f"""
import pickle, sys, torch, neighbour

class Saved:
    pass

if __name__ == "__main__":
    x = torch.arange(3, device="{DEVICE}")
    print(x.take(x).tolist(), sys.argv[1:], type(pickle.loads(pickle.dumps(Saved()))).__name__)
"""


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("sys.exit(3)", 3), ("1 / 0", 1)])
def test_a_script_runs_as_it_would_alone_and_is_reported(tmp_path, ending, status):
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "train.py").write_text(SCRIPT + ending)
    done = run_python(
        "-m", "flag_gems", "run", str(tmp_path / "train.py"), "--help", "--", "a b", check=False, fresh=True
    )
    first, *_, last = done.stdout.splitlines()
    assert first == "[0, 1, 2] ['--help', '--', 'a b'] Saved"
    assert (last.split(), done.returncode) == (["take", "1", "0"], status)
    assert ("ZeroDivisionError" in done.stderr) == (status == 1)


@pytest.mark.parametrize("module", ["project.train", "project"])
def test_a_module_runs_as_under_python(module, tmp_path):
    (package := tmp_path / "project").mkdir()
    for name in "__init__.py", "neighbour.py":
        (package / name).touch()
    for name in "train.py", "__main__.py":
        (package / name).write_text(SCRIPT.replace(", neighbour", "\nfrom . import neighbour") + "print(sys.argv[0])")
    paths = os.pathsep.join([str(tmp_path), str(ROOT / "src"), os.environ.get("PYTHONPATH", "")])
    done = run_python("-m", "flag_gems", "run", "-m", module, "-m", "--version", fresh=True, PYTHONPATH=paths)
    first, path, *_, last = done.stdout.splitlines()
    assert (first, last.split()) == ("[0, 1, 2] ['-m', '--version'] Saved", ["take", "1", "0"])
    assert path == str(package / ("__main__.py" if module == "project" else "train.py"))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (["missing.py"], "cannot open missing.py"),
        (["tests"], "cannot find __main__.py in tests"),
        (["-m", "missing.train"], "no module named 'missing.train'"),
        (["-m", "email"], "no module named 'email.__main__'"),
        (["-m", "sys"], "sys has no Python code"),
    ],
)
def test_a_missing_program_is_named(program, message):
    done = run_python("-m", "flag_gems", "run", *program, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


LATE_SAVER = """
import atexit, pathlib, pickle, sys, threading

class Saved:
    pass

def save(name):
    (pathlib.Path(sys.argv[1]) / name).write_bytes(pickle.dumps(Saved()))

atexit.register(save, "at exit")
threading.Thread(target=lambda: (threading.main_thread().join(), save("by a thread"))).start()
"""


@pytest.mark.parametrize("is_folder", [False, True])
def test_a_script_pickles_its_own_class_after_its_last_line(is_folder, tmp_path):
    (script := tmp_path / "__main__.py").write_text(LATE_SAVER)
    run_python("-m", "flag_gems", "run", str(tmp_path if is_folder else script), str(tmp_path), fresh=True)
    for name in "at exit", "by a thread":
        assert b"Saved" in (tmp_path / name).read_bytes()
