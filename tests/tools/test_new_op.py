"""An operator is added in a copy of the project, as CONTRIBUTING.md tells a newcomer to."""

import inspect
import re

import pytest

import new_op
import skeleton
from flag_gems.registry import NAMES

from ..accuracy_utils import ROOT, UNMEASURED, run_python
from ..conftest import ALL_SAMPLES, ON_GPU
from .repositories import commit_as_main, copy_from_project, git, needs_git

for library in ("ruff", "black", "isort", "diff_cover"):
    pytest.importorskip(library)

SOURCE, REGISTRY, SAMPLES = (f"src/flag_gems/{name}.py" for name in ("ops/masked_fill", "registry", "samples"))


def run_tool(folder, *arguments, **options):
    return run_python(*arguments, cwd=folder, PYTHONPATH=str(folder / "src"), **UNMEASURED, **options)


@pytest.mark.long
@needs_git
@pytest.mark.skipif("masked_fill" in NAMES, reason="the example must become another operator")
@pytest.mark.skipif(ON_GPU, reason="the gate runs in the interpreter")
def test_the_worked_example_passes_the_gate_is_exported_and_gets_a_planner(tmp_path):
    copy_from_project(
        tmp_path, "src", "tests", "tools", "benchmark", "docs", "upstream", "README.md", "pyproject.toml", ".gitignore"
    )
    commit_as_main(tmp_path)
    run_tool(tmp_path, "tools/new_op.py", "masked_fill")
    changed = [line[3:] for line in git(tmp_path, "status", "--porcelain").splitlines()]
    assert sorted(changed) == [SOURCE, REGISTRY, SAMPLES]

    text = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    plain, entry, planned, explaining = re.findall(r"(?s)```python\n(.*?)```", text)
    (tmp_path / SOURCE).write_text(f"{plain}\n\ndef untested() -> int:\n    return 1\n", encoding="utf-8")
    table = (tmp_path / SAMPLES).read_text(encoding="utf-8")
    (tmp_path / SAMPLES).write_text(table[: table.rindex("@traits")] + entry, encoding="utf-8")
    printed = run_tool(tmp_path, "tools/gate_op.py", "masked_fill", "-rp").stdout
    for test in ("a_sample_reaches_our_kernel", "results", "gradients", "the_samples_compile"):
        assert re.search(rf"PASSED \S+::test_{test}\[", printed)
    assert f"): Missing lines {len(plain.splitlines()) + 4}\n" in printed
    assert "| `masked_fill` | `torch.masked_fill` |" in (tmp_path / "docs/operators.md").read_text(encoding="utf-8")

    run_tool(tmp_path, "tools/export_op.py", "masked_fill", "--out", "build/export")
    code = (tmp_path / "build/export" / SOURCE).read_text(encoding="utf-8")
    assert "from flag_gems.utils import libentry" in code
    assert len(code.splitlines()) < 100

    (tmp_path / SOURCE).write_text(planned, encoding="utf-8")
    registry = (tmp_path / REGISTRY).read_text(encoding="utf-8")
    row = re.search(r'Row\("masked_fill".*', registry)[0]
    assert row in text
    (tmp_path / REGISTRY).write_text(registry.replace(row, row.replace(", is_planned=False", "")), encoding="utf-8")
    slow_to_collect = [] if ALL_SAMPLES else ["--ignore=tests/patches", "--ignore=tests/fused", "--ignore=tests/tools"]
    printed = run_tool(tmp_path, "tools/gate_op.py", "masked_fill", "-rp", *slow_to_collect).stdout
    assert re.search(r"PASSED \S+::test_every_row_runs_new_sizes_without_python\[", printed)
    plan = run_tool(tmp_path, script=explaining, TRITON_INTERPRET="1").stdout
    assert "\n".join(plan.splitlines()[:3]) in text


@pytest.mark.parametrize("name", ["masked_fill_", "take_along_dim", "searchsorted", "cummax", "roll"])
def test_a_skeleton_takes_the_arguments_of_every_overload(name):
    overloads = skeleton.overloads_of(name)
    found = {"__name__": "flag_gems.ops.new", "__package__": "flag_gems.ops"}
    exec(re.sub(r"@triton.jit.*\n", "", skeleton.operator_file(name, overloads)), found)
    assert overloads
    for arguments in (overload._schema.arguments for overload in overloads):
        keywords = {item.name: None for item in arguments if item.kwarg_only}
        inspect.signature(found[name]).bind(*[None] * (len(arguments) - len(keywords)), **keywords)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("masked_fil", "the nearest is 'masked_fill'"), ("take", "exists"), ("is_same_size", "no kernel")],
)
def test_what_cannot_be_started(name, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        new_op.main([name])
    assert cause in capsys.readouterr().err
