"""Judges the latest coverage run: the package, and the lines changed against a base. Names what is not covered.

Also writes both results to build/coverage.md.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from coverage import Coverage, CoverageException

CHANGED_LINES_PERCENT = 90  # the package's threshold is in pyproject.toml, where `pytest --cov` finds it too


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="main")
    parser.add_argument("--changed-only", action="store_true", help="after a run of some tests, leave out the package")
    arguments = parser.parse_args()
    base, judges_package = arguments.base, not arguments.changed_only
    summary, xml, changes = (Path("build", name) for name in ("coverage.md", "coverage.xml", "changed-lines.md"))
    coverage = Coverage()
    coverage.load()
    if not coverage.get_data().measured_files():
        parser.exit(2, "There is no coverage to judge: run `make gate`.\n")
    try:
        percent = coverage.report() if judges_package else 0
        coverage.xml_report(outfile=str(xml))
    except CoverageException as error:
        parser.exit(2, f"{error} Run `make gate` again.\n")

    changes.unlink(missing_ok=True)
    diff_cover = sys.executable, "-m", "diff_cover.diff_cover_tool", xml, "--include-untracked"
    options = f"--compare-branch={base}", f"--fail-under={CHANGED_LINES_PERCENT}", f"--format=markdown:{changes}"
    sys.stdout.flush()
    changes_pass = subprocess.call([*diff_cover, *options]) == 0
    if not changes.exists():
        parser.exit(2, f"diff-cover could not compare with {base}.\n")

    needed = coverage.config.fail_under
    verdicts = {f"{needed:g}% of the package, which has {percent:.2f}%": percent >= needed} if judges_package else {}
    verdicts[f"{CHANGED_LINES_PERCENT}% of the lines changed against {base}"] = changes_pass
    lines = "".join(f"- {'Met' if met else 'NOT MET'}: {goal}\n" for goal, met in verdicts.items())
    print(f"\n{lines}", end="")
    with summary.open("w", encoding="utf-8") as file:
        file.write(f"# Coverage\n\n{lines}\n")
        if judges_package:
            coverage.report(file=file, output_format="markdown")
        file.write(f"\n{changes.read_text(encoding='utf-8')}")
    return int(not all(verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
