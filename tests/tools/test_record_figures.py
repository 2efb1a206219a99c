"""`make records`, on a repository whose benchmark only writes a record."""

import json

import pytest

import record_figures
from op_export import timing

from .repositories import commit_as_main, git, needs_git, write

pytestmark = needs_git

CONFTEST = """
def pytest_addoption(parser):
    for flag in "--warmup", "--iter", "--record", "--output":
        parser.addoption(flag)
"""
BENCHMARK = """
import json, pathlib, subprocess, pytest

@pytest.mark.parametrize("name", ["first", "second", "untimed", "wrong"])
def test_it(name, pytestconfig):
    assert name != "wrong"
    changes = subprocess.check_output(["git", "status", "--porcelain", "-uno"], text=True)
    record = {"commit": changes, "tables": [name + pytestconfig.getoption("--iter")]}
    pathlib.Path(pytestconfig.getoption("--output")).write_text("" if name == "untimed" else json.dumps(record))
"""


@pytest.fixture
def records(tmp_path, monkeypatch):
    runs = {"one": ["a.py -k first", "a.py -k second --iter 7"], "two": ["a.py -k wrong"], "three": ["a.py -k untimed"]}
    runs["four"] = ["a.py -k first"]
    files = {"conftest.py": CONFTEST, "benchmark/a.py": BENCHMARK} | {f"{name}.json": '"old"' for name in runs}
    write(tmp_path, files)
    commit_as_main(tmp_path)
    for name, value in {"ROOT": tmp_path, "RECORDS": tmp_path, "RUNS": runs}.items():
        monkeypatch.setattr(record_figures, name, value)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return lambda: {name: json.loads((tmp_path / f"{name}.json").read_text(encoding="utf-8")) for name in runs}


def test_each_record_sees_a_clean_tree_and_a_failed_one_stays(records, capfd):
    assert record_figures.main([]) == 1
    one, four = ({"commit": "", "tables": tables} for tables in (["first45", "second7"], ["first45"]))
    assert records() == {"one": one, "two": "old", "three": "old", "four": four}
    assert "three stays as it was: nothing was timed" in capfd.readouterr().err


def test_parts_of_different_trees_are_not_joined():
    with pytest.raises(ValueError, match="the tree changed"):
        record_figures.joined([{"commit": commit, "tables": []} for commit in ("a", "a-dirty")])


def test_the_exports_device_times_make_one_record_of_this_commit(records, tmp_path, monkeypatch):
    def measure(offer, dtypes, package):
        assert package == tmp_path / "src"
        tables = [{"operator": offer.name, "mode": mode} for mode in ("device", "kernel")]
        return None, json.dumps({"exported": "a hash", "tables": tables})

    (tmp_path / "src" / "flag_gems").mkdir(parents=True)
    monkeypatch.setattr(timing, "measure", measure)
    monkeypatch.setattr(record_figures, "EXPORTS", ["put", "index_select"])
    assert record_figures.main(["upstream", "--upstream", str(tmp_path)]) == 0
    assert json.loads((tmp_path / "upstream.json").read_bytes()) == {
        "commit": git(tmp_path, "rev-parse", "HEAD").strip(),
        "tables": [{"operator": name, "mode": "device"} for name in ("put", "index_select")],
    }


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("one", "M conftest.py"),
        ("five", "there is no record 'five'"),
        ("upstream", "with --upstream"),
        ("--upstream=nowhere", "no checkout of FlagGems"),
    ],
)
def test_local_changes_and_unknown_names_are_refused(records, tmp_path, capsys, name, cause):
    (tmp_path / "conftest.py").write_text(CONFTEST + "\n", encoding="utf-8")
    with pytest.raises(SystemExit):
        record_figures.main([name])
    assert cause in capsys.readouterr().err
    assert set(records().values()) == {"old"}
