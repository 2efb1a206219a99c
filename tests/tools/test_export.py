"""The files of upstream/ and their exports, inside a stand-in for upstream."""

import ast
import json
import re

import pytest
import yaml

import export_op

from ..accuracy_utils import ROOT
from ..conftest import ON_GPU
from .repositories import append, write
from .stand_in import run_in, write_stand_in

for library in ("ruff", "black", "isort"):
    pytest.importorskip(library)
pytestmark = pytest.mark.usefixtures("unmeasured")

OFFERED = sorted(path.stem for path in (ROOT / "upstream").glob("*.py"))


def export_and_register(upstream, name):
    """With the lines that PR.md gives."""
    assert export_op.main([name, "--out", str(upstream), "--untimed"]) == 0
    text = (upstream / "PR.md").read_text(encoding="utf-8")
    (upstream / "PR.md").unlink()
    imported, rows = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    append(
        upstream / "src/flag_gems/ops/__init__.py",
        f"{imported}__all__ += {imported.partition(' import ')[2].strip().split(', ')}\n",
    )
    append(upstream / "src/flag_gems/__init__.py", f"_FULL_CONFIG = ({rows})\n")


@pytest.fixture
def upstream(tmp_path):
    write_stand_in(tmp_path)
    (tmp_path / "src/flag_gems/ops/gather.py").unlink()
    write(tmp_path, {"src/flag_gems/ops/__init__.py": "__all__ = []\n"})
    package = tmp_path / "src/flag_gems/__init__.py"
    package.write_text(package.read_text().partition("_FULL_CONFIG")[0])
    return tmp_path


def test_every_export_passes_its_own_tests_and_lint(upstream):
    for name in OFFERED:
        export_and_register(upstream, name)
    chosen = () if ON_GPU else ("-k", "benchmark or dtype2-shape0 or not samples")
    passed = run_in(upstream, "-m", "pytest", "-q", "-rp", "tests", "benchmark", *chosen).stdout
    for folder in ("tests", "benchmark"):
        assert set(re.findall(rf"PASSED {folder}/test_(\w+)\.py", passed)) == set(OFFERED)
    assert set(re.findall(r"PASSED tests/test_(\w+)\.py::(?!\w+_samples)", passed)) == set(OFFERED)
    files = [str(path) for name in OFFERED for path in upstream.rglob(f"*{name}.py")]
    run_in(upstream, "-m", "ruff", "check", "--isolated", "--line-length=120", "--select=E,F,W", *files)


def test_gather_backward_as_upstream_would_register_it(upstream):
    export_and_register(upstream, "gather_backward")
    script = """
        import torch, flag_gems, repairs

        library = torch.library.Library("aten", "IMPL")
        for key, function in flag_gems._FULL_CONFIG:
            library.impl(key, function, flag_gems.device.upper())
        x = torch.arange(1.0, 4, device=flag_gems.device, requires_grad=True)
        loss = x.gather(0, torch.tensor([2, 0, 2], device=x.device)).pow(3).sum()
        assert torch.autograd.grad(loss, x, retain_graph=True)[0].tolist() == [3, 0, 54]
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        assert torch.autograd.grad(first.sum(), x)[0].tolist() == [6, 0, 36]
    """
    run_in(upstream, script=script)


@pytest.mark.parametrize("name", OFFERED)
def test_a_file_is_short_self_contained_and_in_upstreams_style(name):
    from op_export.definitions import definitions_in, reached
    from op_export.formatting import LICENCE, formatted
    from op_export.offer import offer_of

    offer = offer_of(name)
    definitions = definitions_in(offer.code)
    assert offer.code.startswith(LICENCE)
    assert offer.code == formatted(offer.code)
    assert offer.code.count("\n") <= export_op.MOST_LINES
    assert definitions.keys() <= reached(definitions, [name])
    ours = {ast.unparse(node) for node in ast.parse(offer.code).body if "flag_gems" in ast.unparse(node)}
    assert ours == {"from flag_gems.runtime import torch_device_fn", "from flag_gems.utils import libentry"}
    assert not re.search(r"inline_asm|torch\._[A-Za-z]", offer.code)
    assert offer.reason


def record_of(name, folder):
    from op_export.offer import offer_of
    from op_export.timing import fingerprint

    rows = [{"detail": "inp 4x4", "native_ms": 0.03, "gems_ms": 0.01, "rival_ms": 0.05}]
    tables = [{"operator": name, "dtype": "torch.float16", "mode": mode, "rows": rows} for mode in ("device", "kernel")]
    head = {"format_version": 1, "card": "A card", "versions": {"torch": "2", "triton": "3"}}
    path = folder / f"{name}.json"
    path.write_text(json.dumps(head | {"exported": fingerprint(offer_of(name)), "tables": tables}))
    return path


def test_the_pull_request_fills_the_template(tmp_path):
    export_op.main(
        ["put_", "--out", str(tmp_path), "--issue", "Resolves #5", "--record", str(record_of("put", tmp_path))]
    )
    text = (tmp_path / "PR.md").read_text(encoding="utf-8")
    template = (ROOT / ".github" / "PULL_REQUEST_TEMPLATE.md").read_text(encoding="utf-8")
    assert re.findall("^### .*", text, re.MULTILINE)[:-1] == re.findall("^### .*", template, re.MULTILINE)
    assert all(part in text for part in ("Resolves #5", "A card", "| 3.00 | 3.00 | 3.00 | 5.00 |"))
    entries = yaml.safe_load(re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)[0])
    assert list(entries[0]) == ["id", "description", "for", "labels", "kind", "stages"]
    assert [(entry["id"], entry["for"]) for entry in entries] == [("put_", ["put_"]), ("put", ["put"])]
    assert entries[0]["stages"] == [{"alpha": "5.4"}]


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        export_op.main(list(map(str, arguments)))
    return capsys.readouterr().err


def test_a_record_of_other_code_is_refused(tmp_path, capsys):
    for record, cause in (ROOT / "docs/records/csr.json", "no export"), (record_of("put", tmp_path), "another file"):
        assert cause in refusal(capsys, "gather_backward", "--out", tmp_path / "out", "--record", record)
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten(tmp_path, capsys):
    write(tmp_path, {"benchmark/test_put.py": "mine"})
    assert "benchmark/test_put.py" in refusal(capsys, "put", "--out", tmp_path, "--untimed")
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gahter", "the nearest is 'gather'"), ("mm", "replace the dense one"), ("take", "Write upstream/take.py")],
)
def test_what_cannot_be_exported(tmp_path, capsys, name, cause):
    assert cause in refusal(capsys, name, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_plain_operator_may_import_only_what_upstream_has(tmp_path, capsys, monkeypatch):
    from flag_gems.registry import PUBLIC

    monkeypatch.setitem(PUBLIC, "take", PUBLIC["take"]._replace(is_planned=False))
    assert "needs `from ..kernels.gather.read import plan_read`" in refusal(capsys, "take", "--out", tmp_path)
