"""What gather and scatter share: an index with one entry for each element, which replaces one coordinate."""

from ...kernels.common.access import Access, Axis, Index
from ...runtime.fallback import rejected
from ...runtime.operand import Operand
from ...runtime.plan import Int64
from .checks import check_index_dtype, check_indexable


def check_elements(name: str, inp: Operand, dim: int, index: Operand, src: Operand | None = None) -> None:
    """`dim` is already wrapped. As in PyTorch, an empty index passes whatever its shape and dtype."""
    if src is not None and src.dtype != inp.dtype:
        raise rejected(f"{name}(): Expected self.dtype to be equal to src.dtype, got {inp.dtype} and {src.dtype}")
    if index.numel == 0:
        return
    check_index_dtype(name, index)
    sizes = index.at_least_1d().shape
    for role, other, free_dim in (("self", inp, dim), ("src", src, None)):
        if other is None:
            continue
        limits = other.at_least_1d().shape
        if len(limits) != len(sizes):
            raise rejected(
                f"{name}(): Index tensor must have the same number of dimensions as {role} tensor, "
                f"got {list(index.shape)} and {list(other.shape)}"
            )
        for axis, (size, limit) in enumerate(zip(sizes, limits, strict=True)):
            if size > limit and axis != free_dim:
                exception = "" if free_dim is None else f" apart from dimension {dim}"
                raise rejected(
                    f"{name}(): Size does not match at dimension {axis}: expected index {list(index.shape)} "
                    f"to be no larger than {role} {list(other.shape)}{exception}"
                )
    check_indexable(name, inp, dim, index)


def access_elements(table: Operand, dim: int, index: Operand, values: Operand | Int64) -> Access:
    """Pairs values[i, j, k], or a scalar, with table[i, index[i, j, k], k], for dim 1."""
    table, index = table.at_least_1d(), index.at_least_1d()
    value_strides = values.at_least_1d().strides if isinstance(values, Operand) else (0,) * len(index.shape)
    axes = [
        Axis(size, 0 if axis == dim else table.strides[axis], value_strides[axis], (index.strides[axis],))
        for axis, size in enumerate(index.shape)
    ]
    lookup = Index(index.pointer, table.shape[dim], table.strides[dim])
    return Access(table, values.pointer if isinstance(values, Operand) else values, tuple(axes), (lookup,))
