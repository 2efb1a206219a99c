"""The arguments for exported tests and benchmarks: `<operator>_inputs` serves an operator, in place or not.

Each yields tuples of aten's positional arguments, for a shape of any rank.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

Shape = Sequence[int]
Inputs = Iterator[tuple[Any, ...]]


def whole_numbers(shape: Shape, dtype: torch.dtype, device: str) -> torch.Tensor:
    """Their sums are exact in any order."""
    return torch.empty(tuple(shape), dtype=dtype, device=device).random_(-3, 4)


def as_matrix(shape: Shape) -> tuple[int, int]:
    return shape[0], math.prod(shape[1:])


def random_rows(shape: Shape, device: str) -> torch.Tensor:
    return torch.randint(shape[0], (shape[0],), device=device)


def gather_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    for dim in sorted({0, len(shape) - 1}):
        yield whole_numbers(shape, dtype, device), dim, torch.randint(shape[dim], tuple(shape), device=device)


def gather_backward_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    for inp, dim, index in gather_inputs(shape, dtype, device):
        yield whole_numbers(shape, dtype, device), inp, dim, index, False


def scatter_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    for inp, dim, index in gather_inputs(shape, dtype, device):
        distinct = index.argsort(dim).narrow(dim, 0, (shape[dim] + 1) // 2)
        yield inp, dim, distinct, whole_numbers(shape, dtype, device)


def scatter_add_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    for arguments in gather_inputs(shape, dtype, device):
        yield *arguments, whole_numbers(shape, dtype, device)


def scatter_reduce_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    for reduce in ("mean", "amax"):
        yield *next(scatter_add_inputs(shape, dtype, device)), reduce


def index_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    yield whole_numbers(shape, dtype, device), [random_rows(shape, device)]


def index_put_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    for rows, accumulate in ((torch.randperm(shape[0], device=device), False), (random_rows(shape, device), True)):
        yield whole_numbers(shape, dtype, device), [rows], whole_numbers(shape, dtype, device), accumulate


def index_put_impl_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    yield from index_put_inputs(shape, dtype, device)


def index_select_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    yield whole_numbers(shape, dtype, device), 0, random_rows(shape, device)


def index_add_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    yield whole_numbers(shape, dtype, device), 0, random_rows(shape, device), whole_numbers(shape, dtype, device)


def index_reduce_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    for reduce in ("mean", "amax"):
        yield *next(index_add_inputs(shape, dtype, device)), reduce


def index_copy_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    rows = torch.randperm(shape[0], device=device)
    yield whole_numbers(shape, dtype, device), 0, rows, whole_numbers(shape, dtype, device)


def index_fill_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    yield whole_numbers(shape, dtype, device), 0, random_rows(shape, device), 7.0


def take_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    yield whole_numbers(shape, dtype, device), torch.randint(math.prod(shape), tuple(shape), device=device)


def put_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    yield *next(take_inputs(shape, dtype, device)), whole_numbers(shape, dtype, device), True


def embedding_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    yield whole_numbers(as_matrix(shape), dtype, device), random_rows(shape, device)


def embedding_dense_backward_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    for padding_idx, scale_grad_by_freq in ((-1, False), (0, True)):
        yield *next(embedding_inputs(shape, dtype, device)), shape[0], padding_idx, scale_grad_by_freq


def embedding_backward_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    for arguments in embedding_dense_backward_inputs(shape, dtype, device):
        yield *arguments, False


def bags_of_four(shape: Shape, dtype: torch.dtype, device: str) -> tuple[torch.Tensor, ...]:
    """The table, the indices, the offsets, each index's bag, and a gradient."""
    weight, indices = next(embedding_inputs(shape, dtype, device))
    offsets, bag_of = torch.arange(0, shape[0], 4, device=device), torch.arange(shape[0], device=device) // 4
    return weight, indices, offsets, bag_of, whole_numbers((len(offsets), weight.shape[1]), dtype, device)


def embedding_bag_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    for mode in range(3):
        yield *bags_of_four(shape, dtype, device)[:3], False, mode


def embedding_bag_forward_only_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    yield from embedding_bag_inputs(shape, dtype, device)


def embedding_bag_dense_backward_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    _, indices, offsets, bag_of, grad = bags_of_four(shape, dtype, device)
    yield grad, indices, bag_of, bag_of.bincount(), offsets, shape[0], False, 0, None


def embedding_bag_per_sample_weights_backward_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    *saved, grad = bags_of_four(shape, dtype, device)
    yield grad, *saved, 0
