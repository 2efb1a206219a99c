"""index_select."""

import logging

from torch import Tensor

from ..kernels.gather.read import plan_read
from ..runtime.executor import planner
from ..runtime.fallback import rejected
from ..runtime.operand import Operand
from ..runtime.tracing import new
from ._common.aliasing import prepare_out
from ._common.checks import check_index_dtype, check_indexable, check_operands, wrap_dim
from ._common.slices import access_slices

logger = logging.getLogger(__name__)


def index_select(inp: Tensor, dim: int, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    """out[i, j, k] = inp[i, index[j], k], for dim 1."""
    out = _index_select(inp, dim, index, out)
    logger.debug("GEMS INDEX SELECT")
    return out


@planner
def _index_select(inp: Operand, dim: int, index: Operand, out: Operand | None) -> Operand:
    check_operands("index_select", inp, index)
    dim = wrap_dim(dim, inp)
    on_cpu = inp.device.type == "cpu"  # PyTorch's exception types depend on the device
    if len(index.shape) > 1:
        error = IndexError if on_cpu else RuntimeError
        raise rejected(f"index_select(): Index is supposed to be a vector, but has shape {list(index.shape)}", error)
    check_index_dtype("index_select", index, RuntimeError if on_cpu else NotImplementedError)
    if not inp.shape and index.numel != 1:
        raise rejected(f"index_select(): Index to scalar can have only 1 value, got {index.numel} value(s)")
    shape = (*inp.shape[:dim], index.numel, *inp.shape[dim + 1 :]) if inp.shape else ()
    check_indexable("index_select", inp, dim, index)
    out = prepare_out("index_select", out, shape, inp, [inp, index]) if out else new(shape, inp.dtype, inp.device)
    if out.numel:
        plan_read(access_slices(inp.at_least_1d(), dim, index.at_least_1d(), out.at_least_1d()))
    return out
