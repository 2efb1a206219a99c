"""What take and put share: an index that counts through a tensor as if it were flat."""

from ...kernels.common.access import Access, Axis, Extent, Index, axes_of
from ...runtime.fallback import rejected
from ...runtime.operand import Operand
from .checks import check_index_dtype


def check_flat(name: str, table: Operand, index: Operand) -> None:
    check_index_dtype(name, index, only_long=True)
    if index.numel and not table.numel:
        raise rejected(f"{name}(): every index is out of bounds for an empty tensor", IndexError)


def access_flat(table: Operand, index: Operand, values: Operand) -> Access:
    """Pairs values[*i] with table.flatten()[index[*i]]."""
    *inner, slowest = axes_of(table)
    lookup = Index(index.pointer, table.numel, slowest.table, tuple([Extent(axis.size, axis.table) for axis in inner]))
    index, values = index.at_least_1d(), values.at_least_1d()
    axes = [Axis(size, 0, a, (b,)) for size, a, b in zip(index.shape, values.strides, index.strides, strict=True)]
    return Access(table, values.pointer, tuple(axes), (lookup,), wraps=True, vectorizes=False)
