"""What users stored with a release still opens."""

from pathlib import Path

import pytest
import torch

import flag_gems
from perf_report.records import read_record

RELEASES = Path(__file__).with_name("releases")


def test_a_benchmark_record():
    record = read_record(RELEASES / "4f88f9b" / "record.json")
    assert (record.card, record.versions["triton"], len(record.tables)) == ("NVIDIA H200", "3.6.0", 10)
    (row,) = next(table for table in record.tables if table.operator == "GraphSAGE training").rows
    assert (round(row.speedup, 2), row.native_mb > 0) == (2.18, True)


@pytest.mark.parametrize("stored", ["state_dict.pt", "layer.pt"])
def test_a_block_sparse_layer(stored):
    """Of arange(48).view(6, 8) with blocks of 2 by 4, half of them pruned, and a bias of arange(6)."""
    layer = torch.load(RELEASES / "49e76f0" / stored, weights_only=stored != "layer.pt")
    if isinstance(state := layer, dict):
        (layer := flag_gems.modules.BlockSparseLinear(8, 6, (2, 4))).load_state_dict(state)
    result = layer.to(flag_gems.device)(torch.ones(8, device=flag_gems.device))
    assert result.tolist() == [0, 1, 88, 121, 288, 353]
