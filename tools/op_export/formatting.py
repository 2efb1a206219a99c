"""Leaves code as upstream's pre-commit checks want it."""

import subprocess
import sys

import black
import isort

from . import ExportError

LICENCE = """\
# Copyright 2026 FlagOS Contributors
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
#
# Unless required by applicable law or agreed to in writing, software
# distributed under the License is distributed on an "AS IS" BASIS,
# WITHOUT WARRANTIES OR CONDITIONS OF ANY KIND, either express or implied.
# See the License for the specific language governing permissions and
# limitations under the License.
"""


def formatted(code: str) -> str:
    """Imports go to the top, and unused ones are removed."""
    ordered = isort.code(code, profile="black", known_first_party=["flag_gems"], float_to_top=True)
    command = sys.executable, "-m", "ruff", "check", "--isolated", "--select=F401", "--fix-only", "-"
    pruned = subprocess.run(command, input=ordered, capture_output=True, encoding="utf-8")
    if pruned.returncode:
        raise ExportError(f"ruff could not remove unused imports: {pruned.stderr.strip()}")
    try:
        return black.format_str(pruned.stdout, mode=black.Mode())
    except black.InvalidInput as error:
        raise ExportError(f"black, with which upstream formats, stops at this: {error}") from None
