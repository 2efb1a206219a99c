"""Minima and maxima over a sparse adjacency, which PyTorch Geometric refuses on a GPU for want of a kernel."""

from typing import Any

import torch
from torch import Tensor

from ...dispatch import state
from ...runtime.device import device
from .._redirection import Redirection


def redirected(spmm: Any) -> Redirection:
    def ours(src: Any, other: Tensor, reduce: str) -> Tensor:
        is_refused = reduce in ("min", "max") and isinstance(src, Tensor) and src.layout != torch.strided
        if is_refused and src.device.type == device and state.is_on("_sparse_mm_reduce_impl"):
            return torch.sparse.mm(src.to_sparse_csr(), other, reduce)
        return original(src, other, reduce)

    original = (redirection := Redirection(spmm, ours, is_traced=True)).original
    return redirection
