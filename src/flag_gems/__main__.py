"""python -m flag_gems: checks each operator against native, and on a GPU times both."""

import argparse
import os
import subprocess
import sys

from .runtime import device


def main() -> int:
    argparse.ArgumentParser(prog="python -m flag_gems", description=__doc__).parse_args()
    if device.switched_off():
        print("FLAG_GEMS_DISABLE is set, so there is nothing to check.", file=sys.stderr)
        return 1
    if device.why_unavailable():
        # Triton chooses between compiling and interpreting when it is imported, which has already happened.
        return subprocess.call([sys.executable, "-m", "flag_gems"], env={**os.environ, "TRITON_INTERPRET": "1"})
    from .demo import run

    return 0 if run() else 1


if __name__ == "__main__":
    sys.exit(main())
