"""Times an export beside native and upstream's own kernel, in a process that imports upstream's `flag_gems`."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from flag_gems import samples
from perf_report import markdown
from perf_report.comparison import compare
from perf_report.records import read_record

from .package import ExportError

SCRIPT = Path(__file__).with_name("side_by_side.py")
LEGEND = '"Before" is the kernel that this one replaces. A case that it refuses has no figure there.\n'


def performance(checkout: Path, name: str, code: str) -> str:
    """A pull request's section, for the function `name` in `code`."""
    with tempfile.TemporaryDirectory() as folder:
        module, after, before = (Path(folder, file) for file in ("exported.py", "after.json", "before.json"))
        module.write_text(code, encoding="utf-8")
        shutil.copy(samples.__file__, folder)
        paths = [str(checkout.resolve() / "src"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONDONTWRITEBYTECODE": "1"}
        command = sys.executable, SCRIPT, name, folder
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise ExportError(f"timing it in {checkout} failed, which --record would skip: {cause}")
        comparison = compare(read_record(after), read_record(before) if before.exists() else None)
    return markdown.report(comparison) + (f"\n{LEGEND}" if comparison.before else "")
