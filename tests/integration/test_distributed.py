"""Two ranks that start together on a cold kernel cache. With fewer than two GPUs they use gloo and the interpreter."""

import pytest
import torch

from ..accuracy_utils import UNMEASURED, run_ranks

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="this PyTorch has no torch.distributed")


def test_two_ranks_match_one_process(tmp_path):
    pytest.importorskip("torch_geometric")
    done = run_ranks(2, "-m", "tests.integration.two_ranks", TRITON_CACHE_DIR=str(tmp_path), **UNMEASURED)
    assert done.stdout.count("matches on rank") == 14


def test_experts_that_transformers_has_sharded(tmp_path):
    pytest.importorskip("transformers", minversion="5.17")
    pytest.importorskip("accelerate")
    done = run_ranks(2, "-m", "tests.integration.sharded_experts", str(tmp_path), **UNMEASURED)
    assert done.stdout.count("matches on rank") == 4
