"""Times an export beside PyTorch and upstream's own kernel, in a process that imports upstream's `flag_gems`."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from flag_gems import samples
from perf_report import markdown
from perf_report.comparison import compare
from perf_report.records import Record, read_record

from . import ExportError
from .offer import Offer

SCRIPT = Path(__file__).with_name("side_by_side.py")
LEGEND = (
    "Times are in microseconds, with a cold L2 cache, and speedups are over PyTorch. "
    '"Rival" is the kernel that this one replaces. A case that it refuses has no figure there.'
)
TIMERS = {
    "device": "Time on the device",
    "kernel": "By `do_bench`, which also counts a host that is slower than the device",
}


def fingerprint(offer: Offer) -> str:
    return hashlib.sha256(offer.code.encode()).hexdigest()


def measure(offer: Offer, dtypes: Sequence[object], package: Path) -> tuple[Record, str]:
    """A record, and its text. `package` is the folder that holds the `flag_gems` under which the file is to run."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "exported.py").write_text(offer.code, encoding="utf-8")
        shutil.copy(samples.__file__, folder)
        paths = [str(package.resolve()), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONDONTWRITEBYTECODE": "1"}
        command = sys.executable, str(SCRIPT), folder, offer.name, fingerprint(offer), *map(str, dtypes)
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise ExportError(f"timing it with {package} failed, which --untimed would skip: {cause}")
        path = Path(folder, "record.json")
        return read_record(path), path.read_text(encoding="utf-8")


def record_of(offer: Offer, path: Path) -> Record:
    record = read_record(path)
    if record.exported != fingerprint(offer):
        what = "another file, or an earlier version of it" if record.exported else "no export"
        raise ExportError(
            f"{path} measures {what}. Give the record.json that exporting this {offer.name} left on a GPU"
        )
    return record


def section(record: Record) -> str:
    sections = compare(record).sections
    parts = ["### Performance", f"Measured on {markdown.run_of(record)}. {LEGEND}"]
    for mode, heading in TIMERS.items():
        if timed := [found for found in sections if found.table.mode == mode]:
            parts += [f"#### {heading}", markdown.summarise(timed)]
            parts += [
                f"{markdown.as_text(found.table.dtype)}\n\n{markdown.tabulate([found])}"
                for found in timed
                if mode == "device"
            ]
    return "\n\n".join(parts) + "\n"
