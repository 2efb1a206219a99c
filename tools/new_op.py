"""Starts an operator from aten's schema: its file, its registry row, and its entry in the table of samples."""

import argparse
import difflib
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "src" / "flag_gems"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="new_op.py", description=__doc__)
    parser.add_argument("operator", help="its name in aten, such as masked_fill or masked_fill_")
    name = parser.parse_args(arguments).operator
    import skeleton  # imports torch, which --help need not wait for
    from files import write_all
    from flag_gems.registry import NAMES

    source, registry, samples = PACKAGE / "ops" / f"{name}.py", PACKAGE / "registry.py", PACKAGE / "samples.py"
    if name not in (known := skeleton.aten_names()):
        parser.error(f"aten has no {name!r}; the nearest is {difflib.get_close_matches(name, known, 1, 0)[0]!r}")
    if name in NAMES or source.exists():
        parser.error(f"{name if name in NAMES else source} exists already")
    if not (overloads := skeleton.overloads_of(name)):
        parser.error(f"{name} computes no tensor from a tensor, so there is no kernel to write")
    table = samples.read_text(encoding="utf-8")
    edited = {registry: skeleton.with_row(registry.read_text(encoding="utf-8"), name, overloads)}
    if f"def {name.strip('_')}_inputs(" not in table:  # the in-place form shares its entry
        edited[samples] = table + skeleton.samples_entry(name, overloads)
    write_all({source: skeleton.operator_file(name, overloads)}, edited)
    for command in (("check", "--select=I,F401", "--fix-only"), ("format",)):
        subprocess.run([sys.executable, "-m", "ruff", *command, "--quiet", source, *edited], cwd=ROOT, check=True)
    print(*[path.relative_to(ROOT) for path in (source, *edited)], sep="\n")
    print(f"Write the parts marked TODO, then run `make gate OP={name}`.", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.path.insert(0, str(PACKAGE.parent))
    sys.exit(main())
