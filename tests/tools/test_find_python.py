"""The set-up behind each make target."""

import re

import pytest

import find_python

from ..accuracy_utils import ROOT


@pytest.mark.parametrize(("version", "verdict"), [((3, 9, 0), "too old"), ((3, 15, 0), "too new")])
def test_a_python_without_wheels_is_named_before_anything_is_made(version, verdict, monkeypatch, tmp_path):
    monkeypatch.setattr(find_python, "ROOT", tmp_path)
    monkeypatch.setattr(find_python, "has", lambda *_: False)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=rf"{verdict}.*PYTHON=python3\.14"):
        patch.setattr(find_python.sys, "version_info", version), find_python.main("run")
    assert not list(tmp_path.iterdir())


def test_the_test_target_asks_for_all_of_the_extra_and_all_that_a_test_skips_without():
    extra = re.search(r"(?ms)^test = \[(.*?)\]", (ROOT / "pyproject.toml").read_text())[1]
    modules = {"pytest-xdist": "xdist", "types-PyYAML": "yaml-stubs", "types-tabulate": "tabulate-stubs"}
    packages = re.findall(r'"([\w-]+)', extra)
    assert sorted(find_python.TEST) == sorted(modules.get(name, name.replace("-", "_")) for name in packages)
    source = "".join(path.read_text() for folder in ("tests", "benchmark") for path in (ROOT / folder).rglob("*.py"))
    assert set() < set(re.findall(r'importorskip\("(\w+)', source)) <= set(find_python.MODULES["test"])
