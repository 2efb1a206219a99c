"""What a release made public still works, and what it stored still opens."""

import functools
import inspect
import re

import pytest
import torch

import flag_gems
from perf_report.records import read_record

from .accuracy_utils import ROOT, UNMEASURED, run_python
from .later_operators import RELEASE, SURFACE


@pytest.mark.parametrize("name", SURFACE["names"])
def test_a_name_keeps_its_parameters_and_gains_only_optional_ones(name):
    found = functools.reduce(getattr, name.split("."), flag_gems)
    assert name in flag_gems.__all__ or "." in name or name == "__version__"
    if SURFACE["names"][name] is None:
        return
    released = inspect.signature(eval(f"lambda {SURFACE['names'][name][1:-1]}: None")).parameters.values()
    today = [item.replace(annotation=item.empty) for item in inspect.signature(found).parameters.values()]
    required = {item.name for item in released if item.default is item.empty}  # each may gain a default
    today = [item.replace(default=item.empty) if item.name in required else item for item in today]
    positional = [item for item in released if item.kind != item.KEYWORD_ONLY]
    assert today[: len(positional)] == positional
    assert set(released) <= set(today)
    assert all(item.default is not item.empty for item in today if item not in released)


def test_operators_and_their_keys():
    assert all(getattr(flag_gems.ops, name) is getattr(flag_gems, name) for name in SURFACE["ops"])
    assert set(SURFACE["ops"]) <= {*flag_gems.all_registered_ops(), "bsr_dense_mm"}
    assert set(SURFACE["keys"]) <= set(flag_gems.all_registered_keys())


def test_make_targets():
    assert set(SURFACE["make"]) <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_flags(command):
    text = run_python(*command.split(), "--help", **UNMEASURED).stdout
    assert set(SURFACE["flags"][command]) <= set(re.findall(r"--[\w-]+", text))


def test_a_benchmark_record():
    record = read_record(RELEASE / "record.json")
    assert (record.card, record.versions["triton"], len(record.tables)) == ("NVIDIA H200", "3.6.0", 10)
    (row,) = next(table for table in record.tables if table.operator == "GraphSAGE training").rows
    assert (round(row.speedup, 2), row.native_mb > 0) == (2.18, True)


@pytest.mark.parametrize("stored", ["state_dict.pt", "layer.pt"])
def test_a_block_sparse_layer(stored):
    """Of arange(48).view(6, 8) with blocks of 2 by 4, half of them pruned, and a bias of arange(6)."""
    layer = torch.load(RELEASE.with_name("49e76f0") / stored, weights_only=stored != "layer.pt")
    if isinstance(state := layer, dict):
        (layer := flag_gems.modules.BlockSparseLinear(8, 6, (2, 4))).load_state_dict(state)
    result = layer.to(flag_gems.device)(torch.ones(8, device=flag_gems.device))
    assert result.tolist() == [0, 1, 88, 121, 288, 353]
