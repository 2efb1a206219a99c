"""Measures the manual's records again, all at the present commit. It needs a GPU that nothing else is using."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from op_export import ExportError

ROOT = Path(__file__).resolve().parents[1]
RECORDS = ROOT / "docs" / "records"
DEVICE = "--mode device"
JOBS = "GCN", "GraphSAGE", "GATv2", "sampled", "unchanged", "collected", "pruned", "experts", "dense"
FORMS = "GCN-compiled", "GraphSAGE-compiled", "GCN-csr", "GraphSAGE-csr", "deterministic"
OPERATORS = "perf_embedding.py perf_gather.py perf_index.py perf_index_add.py perf_scatter.py"

# The arguments of pytest for each process of a record. Models get a process each, so that none inherits another's
# memory or compiled code. By default there are 9 ms of warm-up and 45 of measurement.
RUNS = {
    "jobs": [f"perf_jobs.py -k {job}" for job in JOBS],
    "transformers": [f"perf_transformers.py -k {word}" for word in ("Qwen3", "T5")],
    "decoding": ["perf_transformers.py -k decoding"],
    "attention": ["perf_graphs.py -k test_attention"],
    "tables": ["perf_tables.py -k Adagrad"],
    "models": ["perf_models.py -k 'not test_graph_network and not sparse_gradients'"],
    "operators": [f"{OPERATORS} -k 'not pr_363' {DEVICE}"],
    "other": [f"perf_embedding_bag.py perf_other_indexing.py {DEVICE}"],
    "masked": ["perf_masked.py --iter 72 --mode operator"],
    "bsr": [f"perf_bsr.py --iter 72 {DEVICE}"],
    "cold": ["perf_first_call.py", "perf_host_time.py -k new_lengths"],
    "host": ["perf_host_time.py --iter 90"],
    "pr363": ["perf_gather.py -k pr_363 --warmup 90 --iter 900"],  # shorter rounds are mostly noise
    "sparse": [
        f"perf_sparse_training.py -k 'not new_lengths' --iter 18 {DEVICE}",
        "perf_models.py -k sparse_gradients",
    ],
    "pruned": ["perf_sparse_training.py -k new_lengths --iter 18"],
    "segments": [f"perf_graphs.py -k segment_reduce --iter 18 --dtypes float32 {DEVICE}"],
    "specialists": [f"perf_sums.py -k 'not hard' {DEVICE}"],
    "sums": [f"perf_sums.py -k hard {DEVICE}"],
    "sm80": [f"perf_sums.py -k hard --arch sm80 {DEVICE}"],
    "losses": [f"perf_losses.py {DEVICE}"],
    "csr": [f"perf_csr.py --iter 18 {DEVICE}"],
    "sweep": ["perf_sweep.py --iter 9"],
    "switching": ["perf_switching.py"],
    "graphs": [f"perf_models.py -k 'test_graph_network and {form}'" for form in FORMS],
    "products": ["perf_graphs.py -k beyond"],
}
ENVIRONMENTS = {"cold": {"FLAG_GEMS_EXECUTOR": "python"}}
EXPORTS = sorted(path.stem for path in (ROOT / "upstream").glob("*.py"))

Part = dict[str, Any]  # the record of one process


def measure(name: str) -> list[Part]:
    parts = []
    for run in RUNS[name]:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "record.json")
            words = [f"benchmark/{word}" if word.endswith(".py") else word for word in shlex.split(run)]
            flags = ["-q", "--warmup", "9", "--iter", "45", "--record", "json", f"--output={output}"]
            environment = os.environ | ENVIRONMENTS.get(name, {})
            subprocess.run([sys.executable, "-m", "pytest", *flags, *words], cwd=ROOT, env=environment, check=True)
            if not (text := output.read_text(encoding="utf-8")):
                raise ValueError("nothing was timed, which needs a GPU")
            parts.append(json.loads(text))
    return parts


def measure_export(name: str, checkout: Path) -> Part:
    """The device times of a file in upstream/, beside those of the kernel in a checkout of FlagGems."""
    from op_export import offer, pull_request, timing

    found = json.loads(timing.measure(offer.offer_of(name), pull_request.dtypes_of(name), checkout / "src")[1])
    del found["exported"]  # which is of one file
    return found | {
        "commit": git("describe", "--always", "--dirty", "--abbrev=40", "--exclude=*").stdout.strip(),
        "tables": [table for table in found["tables"] if table["mode"] == "device"],
    }


def joined(parts: list[Part]) -> str:
    if len({part["commit"] for part in parts}) > 1:
        raise ValueError("the tree changed while it was measured")
    return json.dumps(parts[0] | {"tables": [table for part in parts for table in part["tables"]]}, indent=1) + "\n"


def git(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="record_figures.py", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="RECORD", help=f"by default all of {', '.join(RUNS)}")
    parser.add_argument("--upstream", type=Path, metavar="CHECKOUT", help="of FlagGems, for the record `upstream`")
    options = parser.parse_args(arguments)
    known = [*RUNS, "upstream"] if options.upstream else list(RUNS)
    names = options.names or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no record {unknown[0]!r}, only {', '.join(RUNS)}, and with --upstream, upstream")
    if options.upstream and not (options.upstream / "src" / "flag_gems").is_dir():
        parser.error(f"{options.upstream} is no checkout of FlagGems, since it lacks src/flag_gems")
    status = git("status", "--porcelain", "-uno")
    if status.returncode or status.stdout:
        parser.error(f"a record must be of a commit, without local changes:\n{status.stdout}{status.stderr}")
    found = {}
    try:
        for name in names:
            try:
                parts = measure(name) if name in RUNS else [measure_export(own, options.upstream) for own in EXPORTS]
                found[name] = joined(parts)
            except (subprocess.CalledProcessError, ValueError, ExportError) as error:
                print(f"{parser.prog}: {name} stays as it was: {error}", file=sys.stderr)
    finally:  # not before, since a changed record would make the tree dirty for the next
        for name, text in found.items():
            (RECORDS / f"{name}.json").write_text(text, encoding="utf-8")
    return int(found.keys() != set(names))


if __name__ == "__main__":
    sys.exit(main())
