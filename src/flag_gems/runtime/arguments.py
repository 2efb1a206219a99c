"""Splits a call's arguments into a key, which a plan needs unchanged, and inputs, which its guards may let vary.

`describe` in executor.cpp lists the same inputs and tensors in the same order.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .compat.tensors import coo_parts
from .operand import Buffer, Operand, Pointer, SparseOperand
from .scalars import bits_of
from .sizes import Real, real_with

BLOCK_LAYOUTS = (torch.sparse_bsr, torch.sparse_bsc)
ELEMENT_LAYOUTS = (torch.sparse_csr, torch.sparse_csc)
COMPRESSED_LAYOUTS = BLOCK_LAYOUTS + ELEMENT_LAYOUTS


class Description(NamedTuple):
    key: tuple[Any, ...]  # the modes, the form of each argument, and which inputs are negative, 0, 1 or larger
    inputs: list[int]
    tensors: list[Tensor]


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def compressed_pattern(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Its compressed indices, and its plain ones."""
    if sparse.layout in (torch.sparse_bsr, torch.sparse_csr):
        return sparse.crow_indices(), sparse.col_indices()
    return sparse.ccol_indices(), sparse.row_indices()


def describe(arguments: Iterable[Any]) -> Description:
    inputs: list[int] = []
    tensors: list[Tensor] = []
    forms = [_form(argument, inputs, tensors) for argument in arguments]
    signs = [2 if value > 1 else -1 if value < 0 else value for value in inputs]
    modes = torch.are_deterministic_algorithms_enabled(), allows_tf32()
    return Description((modes, forms, signs), inputs, tensors)


def _form(item: Any, inputs: list[int], tensors: list[Tensor]) -> tuple[Any, ...]:
    if isinstance(item, Tensor):
        if item.layout != torch.strided:
            return _sparse_form(item, inputs, tensors)
        shape, dtype = item.shape, item.dtype
        inputs += (item.data_ptr(), *shape, *item.stride())
        tensors.append(item)
        first_slot = list(map(id, tensors)).index(id(item))
        is_scalar = item.is_cpu and item.numel() == 1
        scalar = _form(item.item(), inputs, tensors) if is_scalar else None
        return Operand, dtype, item.device, len(shape), first_slot, scalar
    kind = type(item)
    if kind is int or (kind is float and item not in (0, 1)):
        inputs.append(item if kind is int else bits_of(item))
        return (int if kind is int else Real,)
    if kind is list or kind is tuple:
        return list, [_form(member, inputs, tensors) for member in item]
    return None, item, repr(item)  # which tells -0.0 from 0.0, and True from 1.0


def _sparse_form(item: Tensor, inputs: list[int], tensors: list[Tensor]) -> tuple[Any, ...]:
    if item.layout == torch.sparse_coo:
        parts, is_coalesced = coo_parts(item), item.is_coalesced()
    elif item.layout in COMPRESSED_LAYOUTS:
        parts, is_coalesced = (*compressed_pattern(item), item.values()), False
    else:
        return SparseOperand, item.layout, 0, [], False
    inputs += item.shape
    return SparseOperand, item.layout, item.dim(), [_form(part, inputs, tensors) for part in parts], is_coalesced


def stand_ins(call: Description, inputs: Sequence[Any]) -> list[Any]:
    """The arguments as a planner sees them, made of these inputs."""
    taken, slots = iter(inputs), itertools.count()

    def next_sizes(count: int) -> tuple[int, ...]:
        return tuple(itertools.islice(taken, count))

    def stand_in(kind: Any, *details: Any) -> Any:
        if kind is Operand:
            dtype, device, rank, first_slot, scalar = details
            address, shape, strides = next(taken), next_sizes(rank), next_sizes(rank)
            buffer = Buffer(next(slots), device, address, first_slot, scalar and stand_in(*scalar))
            return Operand(shape, strides, Pointer(buffer, dtype))
        if kind is SparseOperand:
            layout, rank, parts, is_coalesced = details
            return SparseOperand(layout, next_sizes(rank), tuple([stand_in(*part) for part in parts]), is_coalesced)
        if kind is list:
            return [stand_in(*member) for member in details[0]]
        return details[0] if kind is None else real_with(next(taken)) if kind is Real else next(taken)

    _, forms, _ = call.key
    return [stand_in(*form) for form in forms]
