"""`make pr-report` in a copy of the project, with timers that measure nothing."""

import json

import pytest

from ..accuracy_utils import UNMEASURED, run_python
from .repositories import append, commit_as_main, copy_from_project, git, needs_git

pytestmark = needs_git

FAKE_TIMERS = """
import flag_gems
from flag_gems.dispatch.state import is_open
from . import timers

timers.AVAILABLE, timers.copy_gbps = True, lambda: 1.0
timers.kernel = lambda *_: getattr(flag_gems, "PRETENDED_MS", 0.2) if is_open() else 1.0
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "a project"
    copy_from_project(folder, "src", "benchmark", "tools", "pyproject.toml", ".gitignore")
    commit_as_main(folder)
    return folder


def measure(project, *arguments):
    environment = {"TRITON_INTERPRET": None, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": "src", **UNMEASURED}
    return run_python("tools/measure_pr.py", *arguments, "--dtypes=float32", cwd=project, check=False, **environment)


def test_each_side_runs_its_own_package(project):
    append(project / "benchmark" / "conftest.py", FAKE_TIMERS)
    append(project / "src" / "flag_gems" / "__init__.py", "PRETENDED_MS = 0.4\n")
    status = git(project, "status", "--porcelain")
    done = measure(project, "take")
    assert done.stdout.startswith("### Performance"), done.stderr
    assert "| 1000 | 200 | 400 | 2.50 |" in done.stdout
    assert "1 of 1 cases" in done.stdout
    commits = [json.loads(path.read_text())["commit"] for path in sorted(project.glob("build/pr-report/*.json"))]
    head = git(project, "rev-parse", "HEAD").strip()
    assert commits == [f"{head}-dirty", head]
    assert git(project, "status", "--porcelain") == status


def test_a_new_operator_is_compared_with_native_alone(project):
    registry = project / "src" / "flag_gems" / "__init__.py"
    append(registry, "all_registered_ops = lambda: ['gather']\n")
    git(project, "commit", "--all", "--message=A base without take")
    git(project, "checkout", "HEAD^", "--", "src")
    append(project / "benchmark" / "conftest.py", FAKE_TIMERS)
    done = measure(project, "take")
    assert "| Case | PyTorch | Ours |" in done.stdout, done.stderr
    assert "main has no take" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["tkae"], "the nearest is 'take'"), (["take", "--base=nowhere"], "nowhere"), (["take"], "takes a GPU")],
)
def test_what_stops_it_is_named(project, arguments, cause):
    done = measure(project, *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr.splitlines()[-1]
