"""The operators that the first release lacks. Suites that list the others by hand take these from the registry."""

from pathlib import Path

import yaml

from flag_gems.registry import NAMES

RELEASE = Path(__file__).parent / "releases" / "4f88f9b"
SURFACE = yaml.safe_load((RELEASE / "surface.yaml").read_bytes())
LATER_NAMES = [name for name in NAMES if name not in SURFACE["names"]]
