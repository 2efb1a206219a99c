"""Times an operator on the base branch and in the working tree, and prints the Performance section.

Both runs use the working tree's benchmarks, so they time the same cases. Other flags go to pytest.
"""

import argparse
import difflib
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pr_report

ROOT = Path(__file__).resolve().parents[1]
NO_TESTS_SELECTED = 5


class MeasurementError(Exception):
    pass


def output_of(*command: str | Path, **options: Any) -> str:
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        raise MeasurementError(f"`{' '.join(map(str, command))}` failed: {done.stderr.strip() or 'no result'}")
    return done.stdout.strip()


def check_out_base(base: str, into: Path) -> None:
    """Takes the commit from which the work branched, and leaves the repository as it is."""
    commit = output_of("git", "merge-base", "--end-of-options", base, "HEAD", cwd=ROOT)
    output_of("git", "clone", "--quiet", "--shared", "--no-checkout", ROOT, into)
    output_of("git", "checkout", "--quiet", "--detach", commit, cwd=into)


def operators_in(tree: Path) -> list[str]:
    """As the benchmarks' markers name them."""
    script = "import flag_gems; print(*flag_gems.all_registered_ops())"
    names = output_of(sys.executable, "-c", script, env={**os.environ, "PYTHONPATH": str(tree / "src")})
    return [name.strip("_") for name in names.split()]


def measure(tree: Path, marker: str, record: Path, flags: Sequence[str]) -> int:
    """Returns pytest's exit status. Its output goes to stderr, so that stdout holds the report alone."""
    # Markers are not strict, because the base lacks those of the operators that the work adds.
    settings = "-o", f'pythonpath="{tree / "src"}"', "-o", "addopts=", "-W", "ignore::pytest.PytestUnknownMarkWarning"
    command = sys.executable, "-m", "pytest", "-q", "benchmark", "-m", marker, *settings, *flags
    return subprocess.call([*command, "--record=json", f"--output={record}"], cwd=ROOT, stdout=sys.stderr)


def measure_both(operator: str, base: str, folder: Path, flags: Sequence[str]) -> list[str]:
    """Returns the arguments for pr_report."""
    marker, known = operator.strip("_"), operators_in(ROOT)
    if marker not in known:
        nearest = difflib.get_close_matches(marker, known, n=1, cutoff=0)[0]
        raise MeasurementError(f"there is no operator {operator!r}; the nearest is {nearest!r}")
    after, before = folder / "after.json", folder / "before.json"
    with tempfile.TemporaryDirectory() as base_tree:
        check_out_base(base, Path(base_tree))
        for stale in (after, before):
            stale.unlink(missing_ok=True)
        status = measure(ROOT, marker, after, flags)
        if status == NO_TESTS_SELECTED:
            raise MeasurementError(f"no benchmark has the marker {marker}")
        if status:
            raise MeasurementError("the benchmarks failed in the working tree")
        if not (after.exists() and after.stat().st_size):
            raise MeasurementError("nothing was timed. That takes a GPU; a maintainer can start the GPU workflow")
        if marker not in operators_in(Path(base_tree)):
            print(f"{base} has no {operator}, so native is the only comparison", file=sys.stderr)
            return [str(after)]
        if measure(Path(base_tree), marker, before, flags):
            raise MeasurementError(f"the benchmarks failed on {base}. The working tree's record is {after}")
    return [str(after), "--before", str(before)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("operator")
    parser.add_argument("--base", default="main", help="the branch to compare with")
    parser.add_argument("--records", type=Path, default=ROOT / "build" / "pr-report", help="where the records stay")
    options, flags = parser.parse_known_args()
    try:
        records = measure_both(options.operator, options.base, options.records.resolve(), flags)
    except (MeasurementError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    print(f"The records are in {options.records}", file=sys.stderr)
    return pr_report.main(records)


if __name__ == "__main__":
    sys.exit(main())
