"""Block-sparse operands, and the dense float64 reference for calls that take them."""

import torch

import flag_gems

from .accuracy_utils import DEVICE, data, gems_assert_equal


def blocks(shape, block, dtype=torch.float32, share=0.5, index_dtype=torch.int64, make=data):
    """A BSR tensor that stores `share` of its blocks. Each batch has a pattern of its own."""
    *batch, rows, columns = (*shape[:-2], shape[-2] // block[0], shape[-1] // block[1])
    stored = round(share * rows * columns)
    chosen = torch.rand(*batch, rows * columns, device=DEVICE).argsort()[..., :stored].sort().values
    starts = torch.arange(rows + 1, device=DEVICE) * columns
    offsets = (chosen.unsqueeze(-2) < starts[:, None]).sum(-1)
    pattern = offsets.to(index_dtype), (chosen % max(columns, 1)).to(index_dtype)
    return torch.sparse_bsr_tensor(*pattern, make((*batch, stored, *block), dtype), shape, check_invariants=True)


def with_values(bsr, values):
    return torch.sparse_bsr_tensor(bsr.crow_indices(), bsr.col_indices(), values, bsr.shape, check_invariants=False)


def exact(tensor):
    """Dense, in float64, on the CPU."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    tensor = tensor.detach().cpu()
    if tensor.layout == torch.strided:
        return tensor.to(torch.float64, copy=True)
    return tensor.double().to_dense() if tensor.values().numel() else torch.zeros(tensor.shape, dtype=torch.float64)


def assert_like_dense(function, *arguments):
    """On whole numbers, our result is the float64 one rounded once."""
    expected = function(*map(exact, arguments))
    with flag_gems.use_gems(strict=True) as gems:
        result = function(*arguments)
    assert gems.report(), "no operator of ours was reached"
    gems_assert_equal(result, expected.to(result.dtype), equal_nan=True)
    return result


def mask_of(sparse):
    """1 at the stored blocks, as `exact` has it."""
    if sparse.layout == torch.sparse_bsc:
        return mask_of(sparse.detach().mT).mT
    return exact(with_values(sparse, torch.ones_like(sparse.values())))
