"""The gate for one operator: ruff, its tests and benchmarks in the interpreter, and the coverage of changed lines."""

import argparse
import difflib
import os
import subprocess
import sys

import operator_table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("operator")
    parser.add_argument("--base", default="main")
    options, for_pytest = parser.parse_known_args()
    from flag_gems.registry import NAMES
    from flag_gems.sample_calls import traits_of

    if (name := options.operator) not in NAMES:
        parser.error(
            f"the registry has no {name!r}; the nearest is {difflib.get_close_matches(name, NAMES, 1, 0)[0]!r}"
        )
    try:
        operator_table.update()
    except LookupError as error:
        parser.error(str(error))
    dtype = str(traits_of(name).dtypes[0]).removeprefix("torch.")
    measured = "--cov", "--cov-report=", "--cov-fail-under=0"
    steps = {
        "ruff": ("-m", "ruff", "check", "."),
        "the format": ("-m", "ruff", "format", "--check", "."),
        "the tests": ("-m", "pytest", "-q", "-m", name.lstrip("_"), *measured, *for_pytest),
        "the benchmarks": ("-m", "pytest", "-q", "benchmark", "-m", name.strip("_"), f"--dtypes={dtype}"),
        "the coverage": ("tools/check_coverage.py", "--base", options.base, "--changed-only"),
    }
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    failed = [step for step, command in steps.items() if subprocess.call([sys.executable, *command], env=environment)]
    print(f"\n{name} fails the gate at: {', '.join(failed)}" if failed else f"\n{name} passes the gate")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
