"""Exported operators, run against native inside an otherwise empty `flag_gems` package."""

import re
import textwrap

import pytest
import yaml

import export_op
from flag_gems.registry import REGISTRY, SPARSE
from op_export import pull_request

from ..accuracy_utils import DEVICE, ROOT, UNMEASURED, run_python
from ..conftest import ON_GPU
from .repositories import append, write

pytest.importorskip("ruff")
pytestmark = pytest.mark.usefixtures("unmeasured")

EXPORTABLE = list(dict.fromkeys(row.function.__name__ for row in REGISTRY if row.dispatch_keys != SPARSE))

# As much of upstream as exported tests and benchmarks use.
UPSTREAM = {
    "src/flag_gems/__init__.py": f"from flag_gems.ops import *\ndevice = {DEVICE!r}\n",
    "src/flag_gems/ops/__init__.py": "__all__ = []\n",
    "tests/__init__.py": "",
    "tests/accuracy_utils.py": """
        import torch

        FLOAT_DTYPES = [torch.float16, torch.float32, torch.bfloat16]

        def to_reference(inp, upcast=False):
            return inp.double() if upcast else inp

        def gems_assert_close(res, ref, dtype):
            torch.testing.assert_close(res, ref.to(dtype))
    """,
    "benchmark/__init__.py": "",
    "benchmark/base.py": """
        import flag_gems, torch

        class GenericBenchmark:
            def __init__(self, op_name, torch_op, input_fn, dtypes):
                self.torch_op, self.input_fn = torch_op, input_fn

            def run(self):
                shapes = (9,), (4, 3, 2)
                cases = [case for shape in shapes for case in self.input_fn(shape, torch.float32, flag_gems.device)]
                assert [self.torch_op(*case) for case in cases]
    """,
}


def export_into(upstream, name):
    """Exports the operator, and registers it with the lines that PR.md gives."""
    assert export_op.main([name, "--out", str(upstream)]) == 0
    text = (upstream / "PR.md").read_text(encoding="utf-8")
    (upstream / "PR.md").unlink()
    imported, listed, rows = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    append(upstream / "src/flag_gems/ops/__init__.py", f"{imported}__all__ += [{listed}]\n")
    append(upstream / "src/flag_gems/__init__.py", f"_FULL_CONFIG = ({rows})\n")


@pytest.fixture
def upstream(tmp_path):
    write(tmp_path, {path: textwrap.dedent(text) for path, text in UPSTREAM.items()})
    return tmp_path


def run_in(upstream, *arguments, **options):
    return run_python(*arguments, cwd=upstream, PYTHONPATH=str(upstream / "src"), **UNMEASURED, **options)


def test_every_exported_operator_passes_its_own_test_and_lint(upstream):
    for name in EXPORTABLE:
        export_into(upstream, name)
    chosen = () if ON_GPU else ("-k", "benchmark or dtype2-shape0 or (gather_backward and not shape2)")
    passed = run_in(upstream, "-m", "pytest", "-q", "-rp", "tests", "benchmark", *chosen).stdout
    for folder in ("tests", "benchmark"):
        assert set(re.findall(rf"PASSED {folder}/test_(\w+)\.py", passed)) == set(EXPORTABLE)
    files = [str(path) for name in EXPORTABLE for path in upstream.rglob(f"*{name}.py")]
    run_in(upstream, "-m", "ruff", "check", "--isolated", "--line-length=120", "--select=E,F,W", *files)


def test_gather_backward_as_upstream_would_register_it(upstream):
    export_into(upstream, "gather_backward")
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


def test_only_what_is_needed_comes_along():
    def kernels(name):
        code = pull_request.export(name).files[f"src/flag_gems/ops/{name}.py"]
        assert not re.search(r"^\s*(from|import) (\.|flag_gems)", code, re.MULTILINE)
        assert code.count("logger.debug(") == 1
        return set(re.findall(r"def gems_(\w+)_kernel\(", code))

    assert kernels("gather") == {"read_by_index"}
    assert kernels("gather_backward") - kernels("index_add") == {"zero_fill"}
    assert kernels("scatter_reduce") - kernels("scatter_add") == {"divide_by_count", "zero_fill"}


def test_the_pull_request_fills_the_template(tmp_path):
    record = ROOT / "docs" / "records" / "bsr.json"
    export_op.main(["gather", "--out", str(tmp_path), "--issue", "Resolves #5", "--record", str(record)])
    text = (tmp_path / "PR.md").read_text(encoding="utf-8")
    template = (ROOT / ".github" / "PULL_REQUEST_TEMPLATE.md").read_text(encoding="utf-8")
    assert re.findall("^### .*", text, re.MULTILINE)[:-1] == re.findall("^### .*", template, re.MULTILINE)
    assert "Resolves #5" in text
    assert "NVIDIA H200" in text
    (entry,) = yaml.safe_load(re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)[0])
    assert list(entry) == ["id", "description", "for", "labels", "kind", "stages"]
    assert (entry["id"], entry["for"]) == ("gather", ["gather", "gather.out"])


def test_compute_ops_in_host_code_get_a_warning(tmp_path, capsys):
    export_op.main(["gather_backward", "--out", str(tmp_path)])
    warned = re.findall(r"(\w+)\.py:\d+: host code calls PyTorch's `(\w+)`", capsys.readouterr().err)
    assert warned == [("update", "fill_"), ("choice", "sort"), ("choice", "copy_"), ("tracing", "zero_")]
    assert pull_request.export("embedding").warnings == []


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
