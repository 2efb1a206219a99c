"""A release that turns a fast path off gets one warning, which names both."""

import sys

import pytest
import torch
import triton

import flag_gems
from flag_gems.dispatch import state
from flag_gems.patches import _torch_geometric
from flag_gems.runtime import device, fallback
from flag_gems.runtime.compat import dynamo


def assert_warns_once(message):
    fallback.warn_once.cache_clear()
    with pytest.warns(match=message) as caught:  # noqa: PT031
        for _ in range(2):
            with flag_gems.use_gems():
                pass
    assert len(caught) == 1


def test_triton(monkeypatch):
    monkeypatch.setattr(device, "KNOWN_TRITON", False)
    assert_warns_once(f"Triton {triton.__version__}, so it launches kernels from Python")


def test_torch(monkeypatch):
    monkeypatch.delattr(torch._dynamo.eval_frame, "innermost_backend")
    monkeypatch.setitem(state.adapters._switches, "torch_compile", dynamo.Rewriting(None, [], *[None] * 3).new_switch())
    assert_warns_once("torch .*, so torch.compile fuses nothing")


def test_pytorch_geometric(monkeypatch):
    pytest.importorskip("torch_geometric")
    monkeypatch.setattr(sys.modules["torch_geometric"], "__version__", "9.0.0")
    monkeypatch.setattr(_torch_geometric, "_adapter", _torch_geometric._adapter.__wrapped__)
    monkeypatch.setitem(state.adapters._switches, "torch_geometric", _torch_geometric.new_switch())
    assert_warns_once("PyTorch Geometric 9.0.0, so its layers are not fused")
