"""Two ranks that start together on a cold kernel cache. With fewer than two GPUs they use gloo and the interpreter."""

import socket

import pytest
import torch

from ..accuracy_utils import UNMEASURED, run_python


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this PyTorch has no torch.distributed")
def test_two_ranks_match_one_process(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    on_cpu = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} if torch.cuda.device_count() < 2 else {}
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    done = run_python(
        *launcher,
        "-m",
        "tests.integration.two_ranks",
        TRITON_CACHE_DIR=str(tmp_path),
        GLOO_SOCKET_IFNAME="lo",
        **on_cpu,
        **UNMEASURED,
    )
    assert done.stdout.count("matches on rank") == 12
