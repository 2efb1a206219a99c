"""The manual's samples run, its links lead somewhere, and its derived tables follow from the records."""

import dataclasses
import json
import re
import shlex
import shutil

import pytest

import derived_tables
import flag_gems
from benchmark.shape_files import read_shapes
from perf_report.records import RecordError, read_publishable

from .accuracy_utils import ROOT, UNMEASURED, run_python

# tools/test_new_op.py runs the samples of CONTRIBUTING.md.
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


def pages_with(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if samples(page, language)], ids=lambda p: p.stem)


@pages_with("python")
def test_a_pages_samples_run_in_order(page, tmp_path):
    done = run_python(script="\n".join(samples(page, "python")), cwd=tmp_path, **UNMEASURED)
    assert "Warning: flag_gems" not in done.stderr
    for shown in samples(page, "text"):  # figures differ between machines, but the rows of a report do not
        for name in re.findall(r"(?m)^(\w+) +\d+ +\d+$", shown):
            assert re.search(rf"(?m)^{name} +\d+ +\d+$", done.stdout), name


def commands():
    """The bare `python -m flag_gems` has a test of its own, and CI is made of the `pip` and `make` commands."""
    lines = [line for page in PAGES for sample in samples(page, "sh") for line in sample.splitlines()]
    found = [shlex.split(line, comments=True)[1:] for line in dict.fromkeys(lines)]
    return [arguments for arguments in found if arguments[:2] == ["-m", "flag_gems"] and arguments[2:]]


@pytest.mark.parametrize("arguments", commands(), ids=lambda arguments: arguments[2])
def test_a_command_runs(arguments):
    assert run_python(*arguments, fresh="run" in arguments, **UNMEASURED).stdout


@pages_with("yaml")
def test_a_yaml_sample_is_read(page, tmp_path):
    for sample in samples(page, "yaml"):
        (path := tmp_path / "sample.yaml").write_text(sample, encoding="utf-8")
        if "shapes:" in sample:
            assert all(read_shapes(path).values())
        else:
            with flag_gems.use_gems(include=path):
                assert flag_gems.all_registered_ops() == re.findall(r"- (\w+)", sample)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in headings], file


@pytest.fixture
def records():
    return {path.stem: read_publishable(path) for path in sorted(derived_tables.RECORDS.glob("*.json"))}


@pytest.mark.parametrize("page", derived_tables.TABLES)
def test_derived_tables_follow_from_the_records(page, records):
    text = (ROOT / page).read_text(encoding="utf-8")
    assert derived_tables.with_current_tables(page, records) == text, "run `make figures`"
    assert all(f"<!-- {marker} -->" in text for marker in derived_tables.TABLES[page])


def test_one_dirty_record_keeps_every_page_as_it_was(tmp_path, monkeypatch):
    shutil.copytree(derived_tables.RECORDS, tmp_path / "records")
    first = min((tmp_path / "records").iterdir())
    first.write_text(json.dumps(json.loads(first.read_bytes()) | {"commit": "a" * 40 + "-dirty"}), encoding="utf-8")
    for name, value in {"ROOT": tmp_path, "RECORDS": first.parent, "PLOT": tmp_path / "plot.svg"}.items():
        monkeypatch.setattr(derived_tables, name, value)
    with pytest.raises(SystemExit, match=f"{first.name}, because it was measured with local changes"):
        derived_tables.main()
    assert list(tmp_path.iterdir()) == [first.parent]


def test_our_times_on_another_card_are_not_put_beside_quoted_ones(records):
    records["tables"] = dataclasses.replace(records["tables"], card="NVIDIA A100")
    with pytest.raises(RecordError, match="from an H200, and ours from NVIDIA A100"):
        derived_tables.with_current_tables("docs/performance.md", records)


def test_the_readmes_plot_follows_from_its_record(records):
    labels = re.findall(r">([^<>]+)</text>", derived_tables.PLOT.read_text(encoding="utf-8"))
    for job, (eager, compiled, _) in derived_tables.figures_of(records["jobs"]).items():
        assert {job, f"{eager:.1f}", f"{compiled:.1f}"} <= set(labels), "run `make figures`"
