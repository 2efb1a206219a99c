"""What the gradients of embedding and embedding_bag share."""

from ...kernels.common.access import Access
from ...kernels.sort.rows import Rows
from ...runtime.fallback import rejected
from ...runtime.operand import Operand
from ...runtime.tracing import new


def new_gradient(name: str, num_weights: int, grad: Operand, spare_rows: int = 0) -> Operand:
    if num_weights < 0:
        raise rejected(RuntimeError(f"{name}(): num_weights must not be negative, but is {num_weights}"))
    return new((num_weights + spare_rows, grad.shape[-1]), grad.dtype, grad.device)


def rows_of_gradient(access: Access, padding_idx: int) -> Rows:
    """The padding row, like any that no index picks, stays zero. The padding index need not lie in the table."""
    return Rows.of(access, padding_idx, fresh=True)
