"""What `--record` writes. docs/benchmarks.md describes the format."""

import json
import subprocess
from pathlib import Path

import torch
import triton

import flag_gems

FORMAT_VERSION = 1


def _commit():
    """That of the package under test, which need not be the benchmarks' own."""
    package = Path(flag_gems.__file__).parent
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=package, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:
        return None


class Record:
    def __init__(self, kind, output):
        self.kind, self.path = kind, Path(output or f"benchmark_result.{kind}")
        self.tables, self.texts = [], []
        if kind != "none":  # a bad path should fail now, not after the measurements
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()

    def add(self, table, text):
        self.tables.append(table)
        self.texts.append(text)

    def save(self):
        if self.kind == "log" and self.texts:
            self.path.write_text("\n".join(self.texts))
        elif self.kind == "json" and self.tables:
            versions = {module.__name__: str(module.__version__) for module in (flag_gems, torch, triton)}
            card = torch.cuda.get_device_name() if flag_gems.device == "cuda" else "interpreter"
            if arch := triton.knobs.runtime.override_arch:
                card += f" running {arch} code"
            head = {"format_version": FORMAT_VERSION, "commit": _commit(), "card": card, "versions": versions}
            self.path.write_text(json.dumps({**head, "tables": self.tables}, indent=1) + "\n")
