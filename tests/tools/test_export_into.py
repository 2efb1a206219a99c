"""`export_op.py --into`, on a stand-in for upstream's checkout."""

import re

import pytest
import yaml

import export_op

from ..accuracy_utils import ROOT
from .repositories import append, commit_as_main, git, needs_git, write
from .stand_in import run_in, write_stand_in

for library in ("ruff", "black", "isort"):
    pytest.importorskip(library)
pytestmark = [needs_git, pytest.mark.usefixtures("unmeasured")]

GATHER = "src/flag_gems/ops/gather.py"


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    monkeypatch.setattr(export_op, "ROOT", tmp_path)
    commit_as_main(write_stand_in(tmp_path / "a checkout"))
    return tmp_path / "a checkout"


def export(upstream, name, *flags):
    """Returns PR.md, and what git says has changed."""
    assert export_op.main([name, "--into", str(upstream), *flags]) == 0
    status = sorted(git(upstream, "status", "--porcelain").splitlines())
    git(upstream, "add", "--all")
    git(upstream, "commit", "--allow-empty", f"--message={name}")
    return (upstream.parent / "build" / "export" / name / "PR.md").read_text(encoding="utf-8"), status


def test_a_replacement_and_then_an_addition(upstream):
    text, status = export(upstream, "gather_backward", "--untimed")
    assert status == [
        *[" M src/flag_gems/ops/__init__.py", f" M {GATHER}", "?? benchmark/test_gather_backward.py"],
        *["?? src/flag_gems/ops/gather_backward.py", "?? tests/test_gather_backward.py"],
    ]
    assert "Performance Optimization\n\n### Description\n\nFixes the gradient of `gather` in bf16" in text
    assert "def test_gather_backward_in_bf16" in (upstream / "tests/test_gather_backward.py").read_text()
    sent = (upstream / "src/flag_gems/ops/gather_backward.py").read_text()
    assert sent == (ROOT / "upstream/gather_backward.py").read_text()
    code = (upstream / GATHER).read_text()
    assert re.findall(r"(?m)^(?:def|import|from) (\w+)", code) == ["logging", "checked", "gather"]

    text, status = export(upstream, "index_add_", "--untimed")
    assert ("New Feature" in text, "Registry lines" in text) == (True, False)
    assert status == [
        *[" M conf/operators.yaml", " M src/flag_gems/__init__.py", " M src/flag_gems/ops/__init__.py"],
        *["?? benchmark/test_index_add_.py", "?? src/flag_gems/ops/index_add_.py", "?? tests/test_index_add_.py"],
    ]
    entries = yaml.safe_load((upstream / "conf/operators.yaml").read_text())["ops"]
    assert [entry["id"] for entry in entries] == ["gather", "index_add_", "zeros"]
    assert entries[1]["stages"] == [{"alpha": "5.10"}]

    script = """
        import torch, flag_gems
        assert [key for key, _ in flag_gems._FULL_CONFIG] == ["gather", "gather_backward", "index_add_", "take"]
        assert flag_gems.ops.__all__ == ["gather", "gather_backward", "index_add_"]
        x, index = torch.arange(3.0, device=flag_gems.device), torch.tensor([2, 0, 2], device=flag_gems.device)
        assert flag_gems.gather(x, 0, index).tolist() == [2, 0, 2]
        assert flag_gems.gather_backward(x, x, 0, index, False).tolist() == [1, 0, 2]
        assert flag_gems.index_add_(x.clone(), 0, index, x).tolist() == [1, 1, 4]
    """
    run_in(upstream, script=script)
    files = GATHER, "src/flag_gems/ops/__init__.py", "src/flag_gems/ops/index_add_.py", "tests/test_index_add_.py"
    run_in(upstream, "-m", "black", "--check", *files)
    run_in(upstream, "-m", "isort", "--profile=black", "--check", *files)


def test_the_same_operator_again_changes_nothing(upstream):
    export(upstream, "index_add_", "--untimed")
    text, status = export(upstream, "index_add_", "--untimed")
    assert (status, "Replaces `index_add_`" in text) == ([], True)


def test_what_else_uses_the_replaced_function_finds_the_new_one(upstream):
    append(upstream / GATHER, "\n\ndef twice(*arguments):\n    return 2 * gather_backward(*arguments)\n")
    write(upstream, {"src/flag_gems/vendor.py": "from flag_gems.ops.gather import _add_slowly, gather_backward\n"})
    git(upstream, "add", "--all"), git(upstream, "commit", "--message=More users")
    export(upstream, "gather_backward", "--untimed")
    code = (upstream / GATHER).read_text()
    assert "from flag_gems.ops.gather_backward import gather_backward  # noqa: F401\n" in code
    assert ("def _add_slowly" in code, "def gather_backward" in code) == (True, False)


def test_a_file_of_the_same_name_keeps_its_other_functions(upstream):
    path = "src/flag_gems/ops/index_select.py"
    write(upstream, {path: "def index_select():\n    pass\n\n\ndef other():\n    return index_select()\n"})
    append(upstream / "src/flag_gems/ops/__init__.py", "from flag_gems.ops.index_select import index_select, other\n")
    git(upstream, "add", "--all"), git(upstream, "commit", "--message=Another operator")
    export(upstream, "index_select", "--untimed")
    code = (upstream / path).read_text()
    assert ("def other" in code, code.count("def index_select("), "def index_select_kernel" in code) == (True, 1, True)


@pytest.mark.gpu
def test_on_a_gpu_the_table_compares_with_upstreams_kernel(upstream):
    assert "| Over the rival |" in export(upstream, "gather_backward")[0]


FAULTS = {
    "uncommitted changes": lambda root: append(root / GATHER, "# mine\n"),
    "no checkout of FlagGems": lambda root: git(root, "rm", "conf/operators.yaml"),
    "already has another reference_of": lambda root: write(root, {"tests/test_index_add_.py": "reference_of = 1\n"}),
    "no longer a list": lambda root: write(root, {"src/flag_gems/ops/__init__.py": "__all__ = ['gather']\n"}),
    "already registers index_add_": lambda root: append(root / "src/flag_gems/__init__.py", '("index_add_", f)\n'),
    "invalid syntax": lambda root: append(root / "src/flag_gems/ops/__init__.py", "<<<<<<< HEAD\n"),
    "Not a directory": lambda root: (root.parent / "build").touch(),  # for PR.md, which comes last
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_failure_is_named_and_changes_nothing(upstream, cause, capsys):
    FAULTS[cause](upstream)
    if cause != "uncommitted changes":
        git(upstream, "add", "--all")
        git(upstream, "commit", "--allow-empty", "--message=A fault")
    before = git(upstream, "status", "--porcelain"), git(upstream, "diff")
    with pytest.raises(SystemExit, match="2"):
        export_op.main(["index_add_", "--into", str(upstream), "--untimed"])
    assert cause in capsys.readouterr().err
    assert (git(upstream, "status", "--porcelain"), git(upstream, "diff")) == before
