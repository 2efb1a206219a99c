"""The table of samples. The demo, the tests, the benchmarks, the exports and the manual all read it.

An entry is `<operator>_inputs`, without the operator's outer underscores, so it serves the in-place form too. For a
shape of any rank it yields aten's arguments: a tuple, which may end in a dict of keywords. Between them they reach
every overload; `out=` is added where needed. The docstring says how users reach the operator, and `@traits` what
the tests may expect of it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

Shape = Sequence[int]
Inputs = Iterator[tuple[Any, ...]]
Entry = Callable[[Shape, torch.dtype, str], Inputs]

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Traits(NamedTuple):
    dtypes: tuple[torch.dtype, ...] = (*FLOATS, *INTEGERS, torch.bool)  # the first serves where one is enough
    # How far a result may be from PyTorch's, in roundings of its largest element. With 0 it must be equal.
    tolerance: float = 0
    is_differentiable: bool = True


def traits(**given: Any) -> Callable[[Entry], Entry]:
    """Takes the fields of `Traits`."""

    def note(entry: Entry) -> Entry:
        vars(entry)["traits"] = Traits(**given)
        return entry

    return note


def whole_numbers(shape: Shape, dtype: torch.dtype, device: str) -> torch.Tensor:
    """Their sums are exact in any order."""
    return torch.empty(tuple(shape), dtype=dtype, device=device).random_(
        -3 * dtype.is_signed, 2 if dtype == torch.bool else 4
    )


def as_matrix(shape: Shape) -> tuple[int, int]:
    return shape[0], math.prod(shape[1:])


def random_rows(shape: Shape, device: str) -> torch.Tensor:
    return torch.randint(shape[0], (shape[0],), device=device)


def gather_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.gather`"""
    for dim in sorted({0, len(shape) - 1}):
        yield whole_numbers(shape, dtype, device), dim, torch.randint(shape[dim], tuple(shape), device=device)


def gather_backward_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """the gradient of `gather`"""
    for inp, dim, index in gather_inputs(shape, dtype, device):
        yield whole_numbers(shape, dtype, device), inp, dim, index, False


def scatter_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.scatter` of a tensor or a scalar, with or without `reduce="add"` or `"multiply"`"""
    for inp, dim, index in gather_inputs(shape, dtype, device):
        distinct = index.argsort(dim).narrow(dim, 0, (shape[dim] + 1) // 2)
        yield inp, dim, distinct, whole_numbers(shape, dtype, device)
    yield inp.clone(), dim, distinct, 2
    yield inp.clone(), dim, distinct, whole_numbers(shape, dtype, device), {"reduce": "multiply"}
    yield inp.clone(), dim, distinct, 2, {"reduce": "add"}


def scatter_add_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.scatter_add`"""
    for arguments in gather_inputs(shape, dtype, device):
        yield *arguments, whole_numbers(shape, dtype, device)


@traits(dtypes=(*FLOATS, *INTEGERS), tolerance=2)
def scatter_reduce_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.scatter_reduce`: sum, prod, mean, amax and amin, with or without `include_self`"""
    for reduce in ("amax", "mean"):
        yield *next(scatter_add_inputs(shape, dtype, device)), reduce, {"include_self": reduce == "amax"}


def index_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`x[i]`, `x[:, i, j]`, `x[mask]`"""
    yield whole_numbers(shape, dtype, device), [random_rows(shape, device)]


def index_put_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.index_put`, with or without `accumulate`, and `x[i] = v`"""
    for rows, accumulate in ((torch.randperm(shape[0], device=device), False), (random_rows(shape, device), True)):
        yield whole_numbers(shape, dtype, device), [rows], whole_numbers(shape, dtype, device), accumulate


def index_put_impl_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """the gradient of `x[i]`"""
    yield from index_put_inputs(shape, dtype, device)


def index_select_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.index_select`"""
    yield whole_numbers(shape, dtype, device), 0, random_rows(shape, device)


def index_add_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.index_add`, and the gradient of `index_select`"""
    yield whole_numbers(shape, dtype, device), 0, random_rows(shape, device), whole_numbers(shape, dtype, device)


@traits(dtypes=(*FLOATS, *INTEGERS), tolerance=2)
def index_reduce_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.index_reduce`"""
    for reduce in ("amax", "mean"):
        yield *next(index_add_inputs(shape, dtype, device)), reduce, {"include_self": reduce == "amax"}


def index_copy_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.index_copy`"""
    rows = torch.randperm(shape[0], device=device)
    yield whole_numbers(shape, dtype, device), 0, rows, whole_numbers(shape, dtype, device)


def index_fill_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.index_fill`"""
    for value in (7.0, torch.full((), 7, dtype=dtype, device=device)):
        yield whole_numbers(shape, dtype, device), 0, random_rows(shape, device), value


def take_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.take`"""
    yield whole_numbers(shape, dtype, device), torch.randint(math.prod(shape), tuple(shape), device=device)


def put_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.put`, and the gradient of `take`"""
    yield *next(take_inputs(shape, dtype, device)), whole_numbers(shape, dtype, device), True


def embedding_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`F.embedding`"""
    yield whole_numbers(as_matrix(shape), dtype, device), random_rows(shape, device)


@traits(dtypes=FLOATS, tolerance=2, is_differentiable=False)
def embedding_dense_backward_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """the gradient of `embedding`, where PyTorch composes it"""
    for padding_idx, scale_grad_by_freq in ((-1, False), (0, True)):
        yield *next(embedding_inputs(shape, dtype, device)), shape[0], padding_idx, scale_grad_by_freq


@traits(dtypes=FLOATS, tolerance=2, is_differentiable=False)
def embedding_backward_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """the gradient of `embedding`"""
    for arguments in embedding_dense_backward_inputs(shape, dtype, device):
        yield *arguments, False


def bags_of_four(shape: Shape, dtype: torch.dtype, device: str) -> tuple[torch.Tensor, ...]:
    """The table, the indices, the offsets, each index's bag, and a gradient."""
    weight, indices = next(embedding_inputs(shape, dtype, device))
    offsets, bag_of = torch.arange(0, shape[0], 4, device=device), torch.arange(shape[0], device=device) // 4
    return weight, indices, offsets, bag_of, whole_numbers((len(offsets), weight.shape[1]), dtype, device)


@traits(dtypes=FLOATS, tolerance=2)
def embedding_bag_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`F.embedding_bag`"""
    for mode in range(3):
        yield *bags_of_four(shape, dtype, device)[:3], False, mode


@traits(dtypes=FLOATS, tolerance=2, is_differentiable=False)
def embedding_bag_forward_only_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`F.embedding_bag`, where no gradient is needed"""
    yield from embedding_bag_inputs(shape, dtype, device)


@traits(dtypes=FLOATS, tolerance=2, is_differentiable=False)
def embedding_bag_dense_backward_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """the gradient of a bag's table"""
    _, indices, offsets, bag_of, grad = bags_of_four(shape, dtype, device)
    yield grad, indices, bag_of, bag_of.bincount(), offsets, shape[0], False, 0, None


@traits(dtypes=FLOATS, tolerance=2, is_differentiable=False)
def embedding_bag_per_sample_weights_backward_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """the gradient of a bag's weights"""
    *saved, grad = bags_of_four(shape, dtype, device)
    yield grad, *saved, 0


def factors(shape: Shape, dtype: torch.dtype, device: str, *batch: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A square matrix that stores its diagonal blocks and about a fifth of the others, and a dense one."""
    rows, width = as_matrix(shape)
    side = math.gcd(rows, 64 if rows > 8 else 2)
    kept = (torch.rand(rows // side, rows // side, device=device) < 0.2).fill_diagonal_(True)
    full = whole_numbers((*batch, rows, rows), dtype, device) * kept.to(dtype).kron(
        kept.new_ones(side, side, dtype=dtype)
    )
    return full.to_sparse_bsr(side), whole_numbers((*batch, rows, width), dtype, device)


@traits(dtypes=FLOATS)
def mm_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.mm` with a [block-sparse](sparse-products.md#block-sparse-matrices) factor"""
    yield factors(shape, dtype, device)


@traits(dtypes=FLOATS)
def addmm_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.addmm` with one"""
    yield whole_numbers(as_matrix(shape), dtype, device), *factors(shape, dtype, device), {"alpha": 2, "beta": 2}


@traits(dtypes=FLOATS)
def bmm_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.bmm` with one"""
    yield factors(shape, dtype, device, 1)


@traits(dtypes=FLOATS)
def baddbmm_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.baddbmm` with one"""
    yield whole_numbers((1, *as_matrix(shape)), dtype, device), *factors(shape, dtype, device, 1)


@traits(dtypes=FLOATS)
def matmul_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`a @ b` with one"""
    yield factors(shape, dtype, device)


@traits(dtypes=FLOATS)
def linear_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`F.linear` with a block-sparse weight"""
    weight, dense = factors(shape, dtype, device)
    yield dense.t(), weight, whole_numbers(shape[:1], dtype, device)


def masked_select_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.masked_select`"""
    for sides in (shape, (*shape[:-1], 1)):
        yield whole_numbers(shape, dtype, device), torch.rand(tuple(sides), device=device) < 0.5


def masked_scatter_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.masked_scatter`, and the gradient of `masked_select`"""
    for arguments in masked_select_inputs(shape, dtype, device):
        yield *arguments, whole_numbers(shape, dtype, device)


def masked_scatter_backward_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """the gradient of `masked_scatter`'s source"""
    for arguments in masked_select_inputs(shape, dtype, device):
        yield *arguments, list(shape)


@traits(dtypes=FLOATS, tolerance=4, is_differentiable=False)
def embedding_renorm_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`max_norm` of `F.embedding` and `F.embedding_bag`"""
    for norm_type in (2.0, 1.0):
        yield *next(embedding_inputs(shape, dtype, device)), 2.5, norm_type


@traits(dtypes=FLOATS, tolerance=2)
def segment_reduce_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.segment_reduce`: sum, prod, mean, max and min, by lengths or offsets"""
    offsets = torch.arange(0, shape[0] + 4, 4, device=device).clamp_(max=shape[0])
    yield whole_numbers(shape, dtype, device), "sum", {"offsets": offsets}
    yield whole_numbers(shape, dtype, device), "mean", {"lengths": offsets.diff(), "unsafe": True, "initial": 2}


@traits(dtypes=FLOATS, tolerance=2, is_differentiable=False)
def segment_reduce_backward_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """the gradient of `segment_reduce`"""
    data, _, keywords = next(segment_reduce_inputs(shape, dtype, device))
    for reduce in ("sum", "mean"):
        yield *whole_numbers((2, len(keywords["offsets"]) - 1, *shape[1:]), dtype, device), data, reduce, keywords
