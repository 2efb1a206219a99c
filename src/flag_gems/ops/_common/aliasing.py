"""What an operator may write to: PyTorch's rules on overlap, and `out=` tensors."""

import warnings
from collections.abc import Sequence

import torch

from ...runtime.fallback import rejected, rejections_are_final
from ...runtime.operand import Operand, is_same_tensor, may_overlap
from ...runtime.tracing import RetryError, copied, filled, invoke


def is_expanded(operand: Operand) -> bool:
    strides = zip(operand.shape, operand.strides, strict=True)
    return 0 not in operand.shape and any(size > 1 and stride == 0 for size, stride in strides)


def check_writable(target: Operand) -> None:
    if is_expanded(target):
        raise rejected(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory "
            "location. Please clone() the tensor before performing the operation."
        )


def coincide(first: Operand, second: Operand) -> bool:
    """Whether they are the same elements in the same order."""
    places = [(item.pointer.buffer.address, item.numel * item.dtype.itemsize, item.strides) for item in (first, second)]
    return places[0] == places[1]


def check_disjoint(target: Operand, source: Operand, may_coincide: bool = False) -> None:
    """Refuses what PyTorch refuses. It too lets views with gaps pass, whose elements may interleave."""
    if not may_overlap(target, source) or (may_coincide and coincide(target, source)):
        return
    if is_same_tensor(target, source) or (target.is_dense and source.is_dense):
        raise rejected(
            "unsupported operation: some elements of the input tensor and the written-to tensor refer to a single "
            "memory location. Please clone() the tensor before performing the operation."
        )


def apart_from(target: Operand, source: Operand) -> Operand:
    """`source`, or if it lies among the target's elements, PyTorch's error or else a copy that writes cannot reach."""
    check_disjoint(target, source)
    return copied(source) if may_overlap(target, source) else source


def check_out(name: str, out: Operand, like: Operand) -> None:
    if out.dtype != like.dtype:
        raise rejected(f"{name}(): Expected out tensor to have dtype {like.dtype}, but got {out.dtype} instead")
    if out.device != like.device:
        raise rejected(f"{name}(): Expected out tensor to have device {like.device}, but got {out.device} instead")
    check_writable(out)


def resize(out: Operand, shape: Sequence[int]) -> None:
    if out.numel:
        invoke(_warn_of_resizing, list(out.shape), list(shape))
    invoke(torch.ops.aten.resize_.default, out, list(shape))


def _warn_of_resizing(old: list[int], new: list[int]) -> None:
    warnings.warn(
        f"An output with one or more elements was resized since it had shape {old}, which does not match the "
        f"required output shape {new}. Resize it to zero elements to reuse it.",
        stacklevel=2,
    )


def prepare_out(
    name: str,
    out: Operand,
    shape: Sequence[int],
    like: Operand,
    inputs: Sequence[Operand],
    may_be: Sequence[Operand] = (),
    strides: Sequence[int] | None = None,
) -> Operand:
    """Checks an `out=` tensor and gives it `shape`. It may not overlap `inputs`, but `may_be` one of those.

    One of another shape gets `strides`, or becomes contiguous.
    Call it after all other checks, so that a bad call leaves `out` as it was.
    """
    check_out(name, out, like)
    if out.shape == tuple(shape):
        for source in inputs:
            check_disjoint(out, source)
        for source in may_be:
            check_disjoint(out, source, may_coincide=True)
        return out
    with rejections_are_final():  # PyTorch resizes it first, and loses the input
        for source in (*inputs, *may_be):
            check_disjoint(out, source)
    resize(out, shape)
    if strides:
        invoke(torch.ops.aten.as_strided_.default, out, list(shape), list(strides))
    raise RetryError  # any view of the same storage may have moved


def target_of(name: str, inp: Operand, out: Operand | None, inputs: Sequence[Operand]) -> Operand:
    """What an update writes to: `inp` in an in-place operator, and otherwise a copy of it."""
    if name.endswith("_"):
        check_writable(inp)
        return inp
    if out is None:
        return copied(inp)
    return filled(prepare_out(name, out, inp.shape, inp, inputs, may_be=[inp]), inp)
