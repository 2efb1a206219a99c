"""What index and index_put share: the rules of advanced indexing."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...kernels.common.access import Access, Axis, Index
from ...runtime.fallback import UnsupportedError, rejected
from ...runtime.operand import Operand, Pointer, broadcast_shape, clone_strides, contiguous_strides, strides_like
from ...runtime.plan import Int64, Slot
from ...runtime.tracing import RetryError, copied, invoke, new
from .checks import INDEX_DTYPES, check_indexable, check_operands, is_gpu

MASK_DTYPES = (torch.bool, torch.uint8)


def check_indices(inp: Operand, indices: Sequence[Operand | None], name: str = "index") -> None:
    given = [index for index in indices if index]
    if any(index.device != inp.device and index.device.type != "cpu" for index in given):
        raise rejected(f"indices should be either on cpu or on the same device as the indexed tensor ({inp.device})")
    check_operands(name, inp)
    dim = 0
    for index in indices:
        is_mask = index is not None and index.dtype in MASK_DTYPES
        if index and not is_mask and index.dtype not in INDEX_DTYPES:
            raise rejected(
                f"tensors used as indices must be long, int, byte or bool tensors, not {index.dtype}", IndexError
            )
        covered = len(index.shape) if index and is_mask else 1
        if dim + covered > len(inp.shape):
            raise rejected(f"too many indices for tensor of dimension {len(inp.shape)}", IndexError)
        if index and is_mask and index.shape != inp.shape[dim : dim + covered]:
            raise rejected(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed tensor "
                f"{list(inp.shape)} from dimension {dim}",
                IndexError,
            )
        if not covered:
            raise UnsupportedError("a 0-dim mask")
        dim += covered
    if not given:
        raise UnsupportedError("no index tensor")


def as_positions(indices: Sequence[Operand | None], where: torch.device) -> list[Operand | None]:
    """Integer indices on the device. PyTorch waits for a mask's count, and for a copy from the host, too."""
    if masks := [index for index in indices if index and index.dtype in MASK_DTYPES]:
        raise RetryError(*[(mask, _positions_in(mask)) for mask in masks])
    return [
        copied(index, device=where, keep_order=True) if index and index.device != where else index for index in indices
    ]


def _positions_in(mask: Operand) -> list[Slot]:
    if mask.dtype == torch.uint8:
        invoke(warnings.warn, "indexing with dtype torch.uint8 is deprecated, please use torch.bool")
    found = invoke(torch.ops.aten.nonzero.default, mask)
    return [invoke(torch.ops.aten.select.int, found, 1, dim) for dim in range(len(mask.shape))]


class Selection(NamedTuple):
    """inp[indices], as an access that still lacks its values."""

    inp: Operand
    axes: list[Axis]
    indices: tuple[Index, ...]
    given: list[Operand]  # the index tensors
    picked: slice  # the axes that come from the indices

    @classmethod
    def of(cls, inp: Operand, indices: Sequence[Operand | None]) -> "Selection":
        given = {dim: index for dim, index in enumerate(indices) if index}
        shape = broadcast_shape(*[index.shape for index in given.values()])
        if shape is None:
            listed = ", ".join(str(list(index.shape)) for index in given.values())
            raise rejected(
                f"shape mismatch: indexing tensors could not be broadcast together with shapes {listed}", IndexError
            )
        for dim, index in given.items() if 0 not in shape else ():
            check_indexable("index", inp, dim, index, IndexError)
        strides = zip(*[broadcast_strides(index, shape) for index in given.values()], strict=True)
        picked = [Axis(size, 0, 0, in_indices) for size, in_indices in zip(shape, strides, strict=True)]
        unindexed = (0,) * len(given)
        kept = [Axis(size, inp.strides[dim], 0, unindexed) for dim, size in enumerate(inp.shape) if dim not in given]
        # The indices' axes take the place of adjacent indexed dims, and otherwise go first.
        place = min(given) if max(given) - min(given) < len(given) else 0
        lookups = tuple([Index(index.pointer, inp.shape[dim], inp.strides[dim]) for dim, index in given.items()])
        return cls(
            inp, kept[:place] + picked + kept[place:], lookups, list(given.values()), slice(place, place + len(picked))
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([axis.size for axis in self.axes])

    def access(self, values: Pointer | Int64, strides: Sequence[int]) -> Access:
        axes = [Axis(a.size, a.table, stride, a.indices) for a, stride in zip(self.axes, strides, strict=True)]
        return Access(self.inp, values, tuple(axes), self.indices, wraps=True)

    def new_result(self) -> Operand:
        return new(self.shape, self.inp.dtype, self.inp.device, self.result_strides())

    def result_strides(self) -> tuple[int, ...]:
        """Dense, with the axes in PyTorch's order: as in the input, or where that says nothing, as in the indices."""
        shape, picked = self.shape, self.shape[self.picked]
        padded = (1,) * self.picked.start + picked + (1,) * (len(shape) - self.picked.stop)
        seen = [_view_strides(_strides_as_int64(index, picked), padded, self.picked) for index in self.given]
        if is_gpu(self.inp) and any(strides != seen[0] for strides in seen[1:]):  # its kernel wants them alike
            is_kept = [Operand(padded, strides, self.inp.pointer).is_contiguous for strides in seen]
            seen = [own if kept else contiguous_strides(padded) for own, kept in zip(seen, is_kept, strict=True)]
        in_indices = [broadcast_strides(Operand(padded, strides, self.inp.pointer), shape) for strides in seen]
        return strides_like(shape, list(zip([axis.table for axis in self.axes], *in_indices, strict=True)))


def _strides_as_int64(index: Operand, shape: tuple[int, ...]) -> tuple[int, ...]:
    """PyTorch expands an index and then converts it, which makes it dense."""
    strides = list(broadcast_strides(index, shape))
    for axis in reversed(range(len(shape) - len(index.shape))):
        if shape[axis] == 1 and index.shape:
            strides[axis] = shape[axis + 1] * strides[axis + 1]
    expanded = Operand(shape, tuple(strides), index.pointer)
    return expanded.strides if index.dtype == torch.int64 else clone_strides(expanded)


def _view_strides(own: tuple[int, ...], padded: tuple[int, ...], place: slice) -> tuple[int, ...]:
    """As `view` adds axes of length 1. It gives each such axis, old or new, the extent of the next as its stride."""
    strides, extent = [0] * len(padded), own[-1] if own else 1
    for axis in reversed(range(len(padded))):
        strides[axis] = extent if padded[axis] == 1 else own[axis - place.start]
        extent = strides[axis] * padded[axis]
    return tuple(strides)


def broadcast_strides(operand: Operand, shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of `operand` when it is expanded to `shape`."""
    added = len(shape) - len(operand.shape)
    kept = zip(operand.shape, operand.strides, shape[added:], strict=True)
    return (0,) * added + tuple([stride if size == wanted else 0 for size, stride, wanted in kept])
