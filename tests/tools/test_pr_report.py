"""tools/pr_report.py, on made-up records and on the committed ones."""

import copy
import json
import re

import pytest

import pr_report
from perf_report import manual, sweeps
from perf_report.comparison import compare
from perf_report.records import read_record

from ..accuracy_utils import ROOT


def row(gems_ms, size=64, native_ms=0.4, **more):
    return {"detail": f"[torch.Size([{size}, 8]), 0]", "native_ms": native_ms, "gems_ms": gems_ms, **more}


def record(*rows, operator="gather", dtypes=("float16",), **head):
    tables = [{"operator": operator, "dtype": f"torch.{d}", "mode": "kernel", "rows": list(rows)} for d in dtypes]
    versions = {"flag_gems": "0.1.0", "torch": "2.11.0", "triton": "3.6.0"}
    return {"format_version": 1, "commit": "a" * 40, "card": "Card A", "versions": versions, "tables": tables, **head}


@pytest.fixture
def report(tmp_path, capsys):
    """Returns the exit status, stdout and stderr."""

    def run(after, before=None, *flags):
        for name, content in (("after", after), ("before", before)):
            if content is not None:
                content = content if isinstance(content, bytes) else json.dumps(content).encode()
                (tmp_path / f"{name}.json").write_bytes(content)
        earlier = ["--before", tmp_path / "before.json"] if before else []
        try:
            status = pr_report.main(list(map(str, [tmp_path / "after.json", *earlier, *flags])))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def cells(output):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line.startswith("|")]


def test_one_record(report):
    status, out, err = report(record(row(0.2, copy_share=0.5), row(0.05, 32), dtypes=("float16", "bfloat16")))
    assert (status, err) == (0, "")
    assert out.startswith(
        "### Performance\n\nMeasured on `Card A`, torch `2.11.0`, Triton `3.6.0`, commit `aaaaaaaaaa`"
    )
    assert re.findall(r"#### `gather`, `(\w+)`, device time", out) == ["float16", "bfloat16"]
    heading, _, *rows = cells(out)[:5]
    assert heading == ["Case", "PyTorch", "Ours", "Speedup", "Of bandwidth limit"]
    assert rows == [
        ["`64x8, 0`", "400", "200", "2.00", "50%"],
        ["`32x8, 0`", "400", "50.0", "8.00", ""],
        ["Geometric mean", "", "", "4.00", ""],
    ]


def test_rows_pair_up_by_their_detail(report):
    before, after = record(row(0.1, 1), row(0.2, 2), row(0.3, 3)), record(row(0.1, 2), row(0.2, 1), row(0.4, 4))
    status, out, _ = report(after, before)
    heading, _, *rows = cells(out)
    assert heading == ["Case", "PyTorch", "Before", "After", "Speedup", "Change in time", "Noise", "Verdict"]
    assert [found[2:] for found in rows] == [
        ["200", "100", "4.00", "-50.0%", "3.0%", ""],
        ["100", "200", "2.00", "+100.0%", "3.0%", "**regression**"],
        ["", "400", "1.00", "", "", ""],
        ["", "", "2.00", "+0.0%", "", ""],
    ]
    assert "1 of 2 cases" in out
    assert "before but not after: 1" in out
    assert status == 0


@pytest.mark.parametrize(
    ("before", "after", "regressed"),
    [
        (row(1.0), row(1.02), False),
        (row(1.0), row(1.04), True),
        (row(1.0, noise=0.1), row(1.14, noise=0.05), False),
        (row(1.0, noise=0.1), row(1.16, noise=0.05), True),
        (row(1.0), row(1.2, native_ms=0.48), False),
        (row(1.0), row(1.2, native_ms=0.2), True),
        (row(1.0), row(0.5), False),
    ],
)
def test_only_more_than_the_noise_is_a_regression(report, before, after, regressed):
    status, out, _ = report(record(after), record(before), "--fail-on-regression")
    assert (status, "**regression**" in out) == (regressed, regressed)


@pytest.mark.parametrize("before", [None, record(row(1.0), operator="take")])
def test_a_check_with_nothing_to_compare_does_not_pass(report, before):
    status, _, err = report(record(row(1.0)), before, "--fail-on-regression")
    assert (status, "some of the same cases" in err) == (2, True)


@pytest.mark.parametrize(
    ("before", "warning"),
    [
        (record(row(1.0), card="Card B"), "different cards: `Card B` and `Card A`"),
        (record(row(1.0), versions={"torch": "2.13.0", "triton": "3.6.0"}), "different versions"),
        (record(row(1.0), dtypes=["float32"]), "no case in common"),
    ],
)
def test_doubtful_comparisons_warn(report, before, warning):
    status, out, err = report(record(row(1.0)), before)
    assert (status, warning in out, warning in err) == (0, True, True)


@pytest.mark.parametrize(
    ("detail", "shown"),
    [
        ("1e3", "`1e3`"),
        ("_index_put_impl_ *a* <b> @name #1", "`_index_put_impl_ *a* <b> @name #1`"),
        ("a|b\n# c", "`a\N{BROKEN BAR}b # c`"),
        ("`x`", "`` `x` ``"),
        ("[torch.Size([]), [1, 2]] note", "`[(), [1, 2]] note`"),
    ],
)
def test_shapes_and_names_stay_text(report, detail, shown):
    assert cells(report(record(row(1.0, detail=detail)))[1])[2][:2] == [shown, "400"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_that_windows_saved(report, encoding):
    saved = json.dumps(record(row(1.0)), indent=1).replace("\n", "\r\n").encode(encoding)
    assert report(saved) == report(record(row(1.0)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "it is empty"),
        (b'{"format_version": 1, "ta', "not JSON"),
        (b"\xff\xd8\xff", "not JSON"),
        ([1], "no `format_version`"),
        (record(row(1.0), format_version=2), "it has format 2"),
        (record(row(1.0), tables=[]), "no tables"),
        (record(row(1.0), card=5), "`card` in it should be text"),
        (record(), "table 1 has no rows"),
        (record(row(1.0), {"detail": "x"}), "row 2 of table 1 has no `native_ms`"),
        (record(row("1.0")), "`gems_ms` in row 1 of table 1 should be a number"),
        (record(row(1.0, label=5)), "`label` in row 1 of table 1 should be text"),
        (record(row(0)), "is 0, which is no measurement"),
        (record(row(1.0, noise=float("nan"))), "`noise` in row 1 of table 1 is nan"),
    ],
)
def test_a_broken_record_is_named_with_the_cause(report, content, cause):
    status, out, err = report(content)
    assert (status, out) == (2, "")
    assert "after.json" in err
    assert cause in err


def test_the_plot_shows_the_same(report, tmp_path):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "plot.svg"
    report(record(row(0.2, detail="$a_1$"), row(0.1)), record(row(0.1, detail="$a_1$"), row(0.1)), "--plot", plot)
    texts = set(re.findall(r">([^<]+)</text>", plot.read_text(encoding="utf-8")))
    assert {"$a_1$", "64x8, 0", "2.00", "4.00", "Before", "Regression", "gather, float16, Card A"} <= texts


def test_a_large_record_makes_one_figure_with_a_line_for_each_operator(report, tmp_path):
    image = pytest.importorskip("matplotlib.image")
    before = json.loads((ROOT / "docs" / "records" / "operators.json").read_bytes())
    after = copy.deepcopy(before)
    after["tables"][0]["rows"][0]["gems_ms"] *= 2
    for name in ("plot.png", "plot.svg"):
        report(after, before, "--plot", tmp_path / name)
    assert max(image.imread(tmp_path / "plot.png").shape) <= 1200
    texts = set(re.findall(r">([^<]+)</text>", (tmp_path / "plot.svg").read_text(encoding="utf-8")))
    assert {"Regression", "bfloat16", *[table["operator"] for table in after["tables"]]} <= texts


def test_a_labelled_record_pairs_with_one_from_before_labels(report):
    before = json.loads((ROOT / "tests" / "releases" / "4f88f9b" / "record.json").read_bytes())
    after = copy.deepcopy(before)
    after["tables"][0]["rows"][0]["label"] = "9 nodes"
    status, out, err = report(after, before, "--fail-on-regression")
    assert (status, err, cells(out)[2][0], "+0.0%" in cells(out)[2]) == (0, "", "`9 nodes`", True)


@pytest.mark.parametrize("name", ["gather_backward backward", "gather_backward through out.backward"])
def test_upstreams_title_for_a_backward_pass_is_spelt_out(report, name):
    status, out, _ = report(record(row(1.0), operator="gather_backward backward"), None, "--only", name)
    assert (status, "#### `gather_backward through out.backward`, " in out) == (0, True)


def test_a_summary_has_a_row_for_each_operator(report, tmp_path):
    both = record(row(0.2), row(0.05), dtypes=("float16", "float32"))
    both["tables"] += record(row(0.8), operator="take")["tables"]
    (page := tmp_path / "page.md").write_text("<!-- after.json: summary of * -->\n<!-- end -->")
    assert report(both, None, "--update", page) == (0, "", "")
    assert cells(page.read_text())[2:] == [
        ["`gather`", "4", "50.0 to 200", "4.00", "2.00", "8.00"],
        ["`take`", "1", "800 to 800", "0.50", "0.50", "0.50"],
    ]


@pytest.mark.parametrize(("flags", "cause"), [(("--plot", "a.doc"), ".svg"), (("--only", "take"), "only of 'gather'")])
def test_bad_flags(report, flags, cause):
    status, _, err = report(record(row(1.0)), None, *flags)
    assert (status, cause in err) == (2, True)


def test_a_page_is_updated_between_its_markers(report, tmp_path):
    page, marker = tmp_path / "page.md", "<!-- after.json: gather, float16 -->"
    others = "<!-- other.json: gather, float16 -->\nkept\n<!-- end -->\n"
    page.write_text(f"Intro\n{marker}\nstale\n<!-- end -->\n{others}")
    assert report(record(row(0.2)), None, "--update", page) == (0, "", "")
    text = page.read_text()
    assert text.startswith(f"Intro\n{marker}\n\n| Case |")
    assert text.endswith(f"2.00 |\n\n<!-- end -->\n{others}")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            "gather, *",
            [["dtype", "Case"], ["`float16`", "`64x8, 0`"], ["`float32`", "`64x8, 0`"], ["", "Geometric mean"]],
        ),
        ("take, float16; g*16", [["Operator", "Case"], ["`take`", "`32x8, 0`"], ["`gather`", "`64x8, 0`"]]),
    ],
)
def test_a_marker_joins_tables(report, tmp_path, names, expected):
    both = record(row(0.2), dtypes=("float16", "float32"))
    both["tables"] += record(row(0.1, 32), operator="take")["tables"]
    (page := tmp_path / "page.md").write_text(f"<!-- after.json: {names} -->\n<!-- end -->")
    assert report(both, None, "--update", page) == (0, "", "")
    heading, _, *rows = cells(page.read_text())
    assert [line[:2] for line in (heading, *rows)] == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<!-- after.json: gather, float16 -->\nprose\n<!-- other.json: a, b -->\n<!-- end -->", "no <!-- end -->"),
        ("<!-- after.json: take, float16 -->\n<!-- end -->", "no table of take"),
        ("prose", "no marker"),
    ],
)
def test_a_page_with_bad_markers_is_left_alone(report, tmp_path, text, cause):
    (page := tmp_path / "page.md").write_text(text)
    status, _, err = report(record(row(0.2)), None, "--update", page)
    assert (status, cause in err, page.read_text()) == (2, True, text)


@pytest.mark.parametrize(("commit", "cause"), [("a" * 40 + "-dirty", "with local changes"), (None, "names no commit")])
def test_a_record_of_no_commit_is_printed_but_not_published(report, tmp_path, commit, cause):
    (page := tmp_path / "page.md").write_text(text := "<!-- after.json: gather, float16 -->\n<!-- end -->")
    status, _, err = report(record(row(0.2), commit=commit), None, "--update", page, "--plot", tmp_path / "plot.svg")
    assert (status, cause in err, page.read_text(), (tmp_path / "plot.svg").exists()) == (2, True, text, False)
    assert report(record(row(0.2), commit=commit))[0] == 0


@pytest.mark.parametrize("path", sorted((ROOT / "docs" / "records").glob("*.json")), ids=lambda path: path.name)
def test_the_manual_follows_from_its_records(path):
    page = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    assert manual.refill(page, path.name, compare(read_record(path))) == page, "run `make figures`"


def test_the_manuals_plot_follows_from_its_record():
    curves = sweeps.curves(read_record(ROOT / "docs" / "records" / "bsr.json").tables[0].rows)
    legend = re.findall(r"(\d+x\d+), ahead from (\d+)%", (ROOT / "docs" / "bsr.svg").read_text(encoding="utf-8"))
    assert legend == [(block, f"{sweeps.break_even(curve):.0f}") for block, curve in curves.items()]
    assert len(legend) == 4


def test_break_even_is_interpolated():
    assert sweeps.break_even([(0, 2.0), (50, 1.5), (90, 0.5)]) == 70
    assert sweeps.break_even([(0, 2.0), (50, 1.5)]) is None


def test_a_label_that_looks_like_a_marker_stays_text(report, tmp_path):
    (page := tmp_path / "page.md").write_text("<!-- after.json: gather, float16 -->\n<!-- end -->\nkept\n")
    hostile, pages = record(row(0.2) | {"label": "a\n<!-- end --> b"}), []
    for _ in range(2):
        assert report(hostile, None, "--update", page) == (0, "", "")
        pages.append(page.read_text())
    assert pages[0] == pages[1]
    assert cells(pages[0])[2][0] == "`a <!-- end --> b`"
