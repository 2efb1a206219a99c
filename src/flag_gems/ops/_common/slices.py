"""What embedding, index_select and index_add share: an index whose entries each pick a whole slice."""

from ...kernels.common.access import Access, Axis, Index
from ...runtime.operand import Operand


def access_slices(table: Operand, dim: int, index: Operand, values: Operand) -> Access:
    """Pairs values[i, *j, k] with table[i, index[*j], k], for dim 1."""
    table_strides = (*table.strides[:dim], *[0] * len(index.shape), *table.strides[dim + 1 :])
    index_strides = (*[0] * dim, *index.strides, *[0] * (len(table.shape) - dim - 1))
    sides = zip(values.shape, table_strides, values.strides, index_strides, strict=True)
    axes = [Axis(size, in_table, in_values, (in_index,)) for size, in_table, in_values, in_index in sides]
    lookup = Index(index.pointer, table.shape[dim], table.strides[dim])
    return Access(table, values.pointer, tuple(axes), (lookup,))
