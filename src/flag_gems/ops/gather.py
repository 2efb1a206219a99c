"""gather and its gradient."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels import tile_sums
from ..kernels.read import plan_read
from ..kernels.tile_sums import Side, Sums
from ..kernels.update import choose_strategy, plan_update
from ..runtime.device import hardware
from ..runtime.handoff import DecomposeError, UnsupportedError, is_wrapped, needs_dispatcher
from ..runtime.launch import Launch, allocator, skip
from ..runtime.layout import Layout, describe, planner
from .checks import check_operands, is_deterministic, prepare_out, wrap_dim
from .elements import access_elements, check_elements

logger = logging.getLogger(__name__)


def gather(inp: Tensor, dim: int, index: Tensor, out: Tensor | None = None, sparse_grad: bool = False) -> Tensor:
    """out[i, j, k] = inp[i, index[i, j, k], k], for dim 1. `sparse_grad` concerns only the backward."""
    table = inp.data_ptr()
    allocate, read = _plan_gather(describe(inp), dim, describe(index), None, table & 15)
    if out is None:
        out = allocate()
    else:
        prepare_out("gather", out, index.shape, inp, inputs=[inp], twins=[index])
        table = inp.data_ptr()  # resizing a view of the same storage moves it
        _, read = _plan_gather(describe(inp), dim, describe(index), describe(out), (table | out.data_ptr()) & 15)
    logger.debug("GEMS GATHER")
    read(table, out.data_ptr(), (index.data_ptr(),))
    return out


@planner
def _plan_gather(
    inp: Layout, dim: int, index: Layout, out: Layout | None, low_address_bits: int
) -> tuple[Callable[[], Tensor], Launch]:
    check_operands("gather", inp, index)
    dim = wrap_dim(dim, inp)
    check_elements("gather", inp, dim, index)
    out = out or Layout.contiguous(index.shape, inp.dtype, inp.device)
    read = plan_read(access_elements(inp, dim, index, out, low_address_bits)) if index.numel else skip
    return allocator(out), read


def gather_backward(grad: Tensor, self: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    """Zeros of the shape of `self`, with out[i, index[i, j, k], k] += grad[i, j, k], for dim 1."""
    if needs_dispatcher(grad) or is_wrapped(index) or is_wrapped(self):
        raise DecomposeError
    if sparse_grad:
        raise UnsupportedError("sparse_grad=True")
    values, ordered = grad.data_ptr(), is_deterministic()
    allocate, fused, add = _plan_backward(describe(grad), self.shape, dim, describe(index), values & 15, ordered)
    logger.debug("GEMS GATHER BACKWARD")
    out = allocate()
    if fused:
        add(out.data_ptr(), values, index.data_ptr())
    else:
        add(out.zero_().data_ptr(), values, (index.data_ptr(),), None)
    return out


@planner
def _plan_backward(
    grad: Layout, shape: torch.Size, dim: int, index: Layout, low_address_bits: int, ordered: bool
) -> tuple[Callable[[], Tensor], bool, Launch]:
    """The allocation, whether the launch writes the zeros too, and the launch."""
    check_operands("gather_backward", grad, index)
    out = Layout.contiguous(shape, grad.dtype, grad.device)
    dim = wrap_dim(dim, out)
    check_elements("gather_backward", out, dim, index, grad)
    if not index.numel:
        return allocator(out), False, skip
    access = access_elements(out, dim, index, grad, low_address_bits)
    strategy = choose_strategy(access, "add", ordered)
    if grad.dtype.is_floating_point and strategy != "sorted":
        extents = access.table.shape
        sides = [Side(extent, a.size, a.values, *a.indices) for extent, a in zip(extents, access.axes, strict=True)]
        sums = Sums(out, grad.dtype, index.dtype, sides[:dim], sides[dim], sides[dim + 1 :], access.reach)
        card = hardware(out.device)
        tile = tile_sums.choose_tile(sums, card)
        # Without a scratchpad, the fused kernel rounds 16-bit sums at every step.
        rounds_often = grad.dtype.itemsize == 2 and not tile.shared and strategy == "private"
        if tile_sums.fusing_pays(sums, tile, card) and not rounds_often:
            return allocator(out), True, tile_sums.plan_tile_sums(sums, tile)
    return allocator(out), False, plan_update(access, "add", ordered)
