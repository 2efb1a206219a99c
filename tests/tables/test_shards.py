"""Sharded tables against one process. ranks.py has the checks."""

import pytest
import torch

from ..accuracy_utils import UNMEASURED, run_ranks

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="this PyTorch has no torch.distributed")


@pytest.mark.long
def test_three_ranks_save_and_two_resume(tmp_path):
    for ranks, environment in (3, UNMEASURED), (2, {}):
        done = run_ranks(ranks, "-m", "tests.tables.ranks", str(tmp_path), **environment)
        assert done.stdout.count("all hold") == ranks
    assert done.stdout.count("resumed") == 2


@pytest.mark.gpu
def test_nccl_on_one_gpu(tmp_path):
    assert "all hold with nccl" in run_ranks(1, "-m", "tests.tables.ranks", str(tmp_path)).stdout


@pytest.mark.long
def test_the_example_under_torchrun():
    lines = run_ranks(2, "examples/train_recommender.py", **UNMEASURED).stdout.splitlines()
    first, *_, last = (float(line.split()[-1]) for line in lines if line.startswith("step"))
    assert last < first
    assert ["embedding_bag_collection", "10", "0"] in [line.split() for line in lines]
