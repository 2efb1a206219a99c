"""Exported operators, run against native inside a stand-in for upstream."""

import re

import pytest
import yaml

import export_op
from flag_gems.registry import REGISTRY, SPARSE

from ..accuracy_utils import ROOT
from ..conftest import ALL_SAMPLES, ON_GPU
from .repositories import append, write
from .stand_in import run_in, write_stand_in

for library in ("ruff", "black", "isort"):
    pytest.importorskip(library)
pytestmark = pytest.mark.usefixtures("unmeasured")

PORTABLE = ["gather_backward", "scatter_add_", "index_add_", "embedding_dense_backward"]
DENSE = {row.function.__name__: row.function.__module__ for row in REGISTRY if row.dispatch_keys != SPARSE}
# The functions of one file reach nearly the same code.
ONE_OF_EACH_FILE = {module: name for name, module in DENSE.items() if name not in PORTABLE}.values()
EXPORTED = list(DENSE) if ALL_SAMPLES else [*PORTABLE, *ONE_OF_EACH_FILE]


def exported(name):
    from op_export.pull_request import export

    return export(name)


def export_and_register(upstream, name):
    """With the lines that PR.md gives."""
    assert export_op.main([name, "--out", str(upstream)]) == 0
    text = (upstream / "PR.md").read_text(encoding="utf-8")
    (upstream / "PR.md").unlink()
    imported, listed, rows = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    append(upstream / "src/flag_gems/ops/__init__.py", f"{imported}__all__ += [{listed}]\n")
    append(upstream / "src/flag_gems/__init__.py", f"_FULL_CONFIG = ({rows})\n")


@pytest.fixture
def upstream(tmp_path):
    write_stand_in(tmp_path)
    (tmp_path / "src/flag_gems/ops/gather.py").unlink()
    write(tmp_path, {"src/flag_gems/ops/__init__.py": "__all__ = []\n"})
    package = tmp_path / "src/flag_gems/__init__.py"
    package.write_text(package.read_text().partition("_FULL_CONFIG")[0])
    return tmp_path


def test_every_exported_operator_passes_its_own_test_and_lint(upstream, monkeypatch):
    if not ALL_SAMPLES:
        monkeypatch.setattr("black.format_str", lambda code, mode: code)  # which takes seconds for a large operator
    for name in EXPORTED:
        export_and_register(upstream, name)
    chosen = () if ON_GPU else ("-k", "benchmark or dtype2-shape0 or (gather_backward and not shape2)")
    passed = run_in(upstream, "-m", "pytest", "-q", "-rp", "tests", "benchmark", *chosen).stdout
    for folder in ("tests", "benchmark"):
        assert set(re.findall(rf"PASSED {folder}/test_(\w+)\.py", passed)) == set(EXPORTED)
    files = [str(path) for name in EXPORTED for path in upstream.rglob(f"*{name}.py")]
    rules = "--select=E,F,W", *([] if ALL_SAMPLES else ["--ignore=E501"])  # black is what shortens the lines
    run_in(upstream, "-m", "ruff", "check", "--isolated", "--line-length=120", *rules, *files)


def test_gather_backward_as_upstream_would_register_it(upstream):
    export_and_register(upstream, "gather_backward")
    script = """
        import logging, pytest, torch, flag_gems

        logging.basicConfig(format="%(name)s: %(message)s")
        logging.getLogger("flag_gems").setLevel(logging.DEBUG)
        x = torch.ones(4, 3, device=flag_gems.device, requires_grad=True)
        index = torch.tensor([[0, 3, 3], [0, 1, 3]], device=flag_gems.device)
        expected = torch.autograd.grad(x.gather(0, index).sum(), x)
        library = torch.library.Library("aten", "IMPL")
        for key, function in flag_gems._FULL_CONFIG:
            library.impl(key, function, flag_gems.device.upper())
        torch.testing.assert_close(torch.autograd.grad(x.gather(0, index).sum(), x), expected)
        with pytest.raises(NotImplementedError, match="derivative"):  # and never a silently wrong second derivative
            torch.autograd.grad(x.gather(0, index).square().sum(), x, create_graph=True)
    """
    assert "flag_gems.ops.gather_backward: GEMS GATHER BACKWARD" in run_in(upstream, script=script).stderr


@pytest.mark.parametrize("name", PORTABLE)
def test_a_portable_operator_reads_as_upstreams_own(name):
    found = exported(name)
    code = found.new[f"src/flag_gems/ops/{name}.py"]
    assert (found.warnings, found.lines) == ([], len(code.splitlines()))
    assert all(text.startswith("# Copyright") for text in found.new.values())
    kernels = len(re.findall(r"def \w+_kernel", code))
    assert code.count("@libentry()") == code.count("with torch_device_fn.device(") == kernels
    assert not re.search(r"inline_asm|tl\.tuple|tl\.tensor|(torch|triton|tl)(\.\w+)*\._", code)
    imported = set(re.findall(r"^(?:from|import) ([\w.]+)", code, re.MULTILINE)) - {"logging", "math", "typing"}
    assert imported == {"torch", "triton", "triton.language", "flag_gems.runtime", "flag_gems.utils"}


@pytest.mark.parametrize("name", EXPORTED)
def test_no_export_has_private_api_or_assembly(name, monkeypatch):
    monkeypatch.setattr("black.format_str", lambda code, mode: code)
    code = exported(name).new[f"src/flag_gems/ops/{name}.py"]
    assert re.search(r"kernel\[(grid|\(.*)\]\(", code)
    assert not re.search(r"inline_asm|tl\.tuple|triton\.(runtime|knobs)|(torch|triton|tl|forward_ad)(\.\w+)*\._", code)
    imported = set(re.findall(r"^\s*(?:from|import) ([\w.]+)(?= import|$| as)", code, re.MULTILINE))
    standard = {
        "collections.abc",
        "contextlib",
        "contextvars",
        "dataclasses",
        "functools",
        "inspect",
        "logging",
        "itertools",
        "math",
    }
    public = {"torch", "torch.autograd", "triton", "triton.language", "flag_gems.runtime", "flag_gems.utils"}
    assert imported <= {*standard, "typing", "warnings", *public}


def test_exported_planners_start_again_and_tell_overlaps(upstream, monkeypatch):
    monkeypatch.setattr("black.format_str", lambda code, mode: code)
    for name in ("index", "index_fill_", "take"):
        export_and_register(upstream, name)
    script = """
        import pytest, torch, flag_gems, repairs

        x = torch.arange(13.0, device=flag_gems.device)[1:].view(3, 4)
        rows, expected = torch.tensor([2], device=x.device), x.clone()
        assert torch.equal(flag_gems.index(x, [x % 3 == 0]), x[x % 3 == 0])
        assert flag_gems.take(x.t(), rows, out=x.new_empty(0)).tolist() == [9]
        assert torch.equal(flag_gems.index_fill_(x, 1, rows, x[0, 0]), expected.index_fill_(1, rows, 1))
        with pytest.raises(RuntimeError, match="single memory location"):
            flag_gems.take(x, rows, out=x[0, :1])
    """
    run_in(upstream, script=script)


def test_only_what_is_needed_comes_along():
    def kernels(name):
        code = exported(name).new[f"src/flag_gems/ops/{name}.py"]
        assert not re.search(r"^\s*(from|import) \.", code, re.MULTILINE)
        assert code.count("logger.debug(") == 1
        return set(re.findall(r"def (\w+)_kernel\(", code))

    assert kernels("gather") == {"gems_read_by_index"}
    assert kernels("gather_backward") - kernels("index_add_") == {"slab_sums"}
    assert kernels("scatter_reduce") - kernels("scatter_add") == {"gems_divide_by_count"}


def test_the_pull_request_fills_the_template(tmp_path):
    record = ROOT / "tests" / "releases" / "4f88f9b" / "record.json"
    export_op.main(["gather", "--out", str(tmp_path), "--issue", "Resolves #5", "--record", str(record)])
    text = (tmp_path / "PR.md").read_text(encoding="utf-8")
    template = (ROOT / ".github" / "PULL_REQUEST_TEMPLATE.md").read_text(encoding="utf-8")
    assert re.findall("^### .*", text, re.MULTILINE)[:-1] == re.findall("^### .*", template, re.MULTILINE)
    assert "Resolves #5" in text
    assert "NVIDIA H200" in text
    (entry,) = yaml.safe_load(re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)[0])
    assert list(entry) == ["id", "description", "for", "labels", "kind", "stages"]
    assert (entry["id"], entry["for"]) == ("gather", ["gather", "gather.out"])
    assert entry["stages"] == [{"alpha": "5.4"}]


def test_compute_ops_in_host_code_and_a_large_size_get_warnings(tmp_path, capsys):
    export_op.main(["scatter_add", "--out", str(tmp_path)])
    err, lines = capsys.readouterr().err, len((tmp_path / "src/flag_gems/ops/scatter_add.py").read_text().splitlines())
    warned = re.findall(r"(\w+)\.py:\d+: host code calls PyTorch's `(\w+)`", err)
    in_kernels = [("update", "fill_"), ("choice", "sort"), ("choice", "copy_")]
    assert warned == [*in_kernels, ("aliasing", "as_strided_"), ("aliasing", "copy_"), ("tracing", "copy_")]
    assert [warning for warning in exported("embedding").warnings if "compute op" in warning] == []
    assert f"warning: scatter_add has {lines} lines" in err


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        export_op.main(list(map(str, arguments)))
    return capsys.readouterr().err


def test_nothing_is_overwritten(tmp_path, capsys):
    write(tmp_path, {"benchmark/test_take.py": "mine"})
    assert "benchmark/test_take.py" in refusal(capsys, "take", "--out", tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


@pytest.mark.parametrize(("name", "cause"), [("gahter", "the nearest is 'gather'"), ("mm", "replace the dense one")])
def test_what_cannot_be_exported(tmp_path, capsys, name, cause):
    assert cause in refusal(capsys, name, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
