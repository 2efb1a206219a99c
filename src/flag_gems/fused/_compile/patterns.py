"""Finds, in a graph of aten's operators, the products of rows that are read by index, and their reductions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...ops._common.checks import FLOATS, INDEX_DTYPES
from ...runtime.compat.dynamo import are_same_sizes, likely_size

aten, prims = torch.ops.aten, torch.ops.prims

READS = aten.index.Tensor, aten._unsafe_index.Tensor
WRITES = aten.index_put.default, aten._unsafe_index_put.default
MASKED_WRITE = aten._unsafe_masked_index_put_accumulate.default  # an embedding's gradient, in newer releases
RESHAPES = aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.unsqueeze.default
COPIES = aten.clone.default, aten.alias.default, aten.detach.default
VIEWS = (aten.select.int, aten.slice.Tensor, aten.permute.default, aten.squeeze.dim, *RESHAPES)


class Index(NamedTuple):
    vector: Node
    wraps: bool  # whether negative ones count from the end

    @property
    def identity(self) -> Any:
        """Equal for equal views of one tensor, which each layer makes anew."""
        return _identity(self.vector)


class Rows(NamedTuple):
    """x[index]."""

    x: Node
    at: Index


class Product(NamedTuple):
    """Of [edges, *features]. A weight has that rank, and is the same along the last axis."""

    rows: tuple[Rows, ...] = ()
    weights: tuple[Node, ...] = ()
    ties: tuple["Product", ...] = ()  # two, each with one read: 1 where they are equal, and else 0

    @property
    def nodes(self) -> list[Node]:
        return [*[rows.x for rows in self.rows], *self.weights, *[node for side in self.ties for node in side.nodes]]


class Reduction(NamedTuple):
    """Row d of `base` takes in the terms whose index is d. Only a sum has a `base` other than zeros, or keeps it."""

    base: Node
    at: Index
    terms: Node
    reduce: str


def value_of(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node


def is_zeros(node: Node) -> bool:
    return node.target is aten.full.default and isinstance(node.args[1], int | float) and not node.args[1]


def _accumulates(node: Node) -> bool:
    return node.target in WRITES and len(node.args) > 3 and bool(node.args[3])


def reduction_at(node: Node) -> Reduction | None:
    args: Any = node.args
    index, reduce = None, "sum"
    if _accumulates(node):
        index, terms = _first_axis(args[1]), args[2]
    elif node.target is aten.index_add.default and node.kwargs.get("alpha", 1) == 1 and _is_first(*args[:2]):
        index, terms = _vector(args[2], wraps=False), args[3]
    elif node.target in (aten.scatter_add.default, aten.scatter_reduce.two) and _is_first(*args[:2]):
        index, terms, reduce = _expanded(args[2], value_of(args[3])), args[3], (*args, "sum")[4]
        keeps_base = node.kwargs.get("include_self", True)
        if reduce == "prod" or (keeps_base and reduce != "sum") or not (keeps_base or is_zeros(args[0])):
            return None
    if index and are_same_sizes(value_of(terms).shape, (len_of(index), *value_of(node).shape[1:])):
        return Reduction(args[0], index, terms, reduce)
    return None


def table_sum_at(node: Node) -> tuple[Reduction, Node | None] | None:
    """A sum of any terms into rows, as the gradient of `table[index]` is, and perhaps a mask of the terms that count.

    Here the index may have several axes.
    """
    args: Any = node.args
    if node.target is MASKED_WRITE:
        base, mask, indices, terms = args
    elif _accumulates(node):
        (base, indices, terms), mask = args[:3], None
    else:
        return (found, None) if (found := reduction_at(node)) and found.reduce == "sum" else None
    index = value_of(indices[0]) if all(other is None for other in indices[1:]) else None
    is_index = isinstance(index, Tensor) and index.dim() and index.dtype in INDEX_DTYPES
    if is_index and are_same_sizes(value_of(terms).shape, (*index.shape, *value_of(node).shape[1:])):  # type: ignore[union-attr]
        return Reduction(base, Index(indices[0], wraps=True), terms, "sum"), mask
    return None


def is_transposed(terms: Node) -> bool:
    """Whether the last axis is the slowest in all that the terms are computed from. Inductor's loops follow those."""
    shape, waiting, seen, found = value_of(terms).shape, [terms], {terms}, []
    while waiting:
        node = waiting.pop()
        if node.target is prims.convert_element_type.default or torch.Tag.pointwise in getattr(node.target, "tags", ()):
            whole = [own for own in node.all_input_nodes if are_same_sizes(getattr(value_of(own), "shape", ()), shape)]
            waiting += set(whole) - seen
            seen.update(whole)
        else:
            *others, last = map(likely_size, value_of(node).stride())
            found.append(all(own < last or likely_size(size) == 1 for own, size in zip(others, shape, strict=False)))
    return bool(found) and all(found)


def summed_axes(node: Node) -> int:
    """How many last axes the node sums, if it leaves the first and does nothing else."""
    if node.target is not aten.sum.dim_IntList or not node.args[1]:
        return 0
    rank, dims = value_of(node.args[0]).dim(), value_of(node.args[1])
    is_trailing = 0 < len(dims) < rank and sorted(dim % rank for dim in dims) == [*range(rank - len(dims), rank)]
    return len(dims) * is_trailing


def len_of(index: Index) -> Any:
    return value_of(index.vector).shape[0]


def product_at(node: Any, like: Tensor) -> Product | None:
    """The factors of a node that broadcasts to `like`. Casts between floats are left out, as Inductor's fusions do."""
    value = value_of(node)
    if not isinstance(value, Tensor) or value.dim() != like.dim() or value.device != like.device:
        return None
    args: Any = node.args
    if not are_same_sizes(value.shape, like.shape):
        is_weight = are_same_sizes((value.shape[0], value.shape[-1]), (like.shape[0], 1)) and not value.is_complex()
        return Product(weights=(node,)) if is_weight else None
    if node.target in (*COPIES, aten.expand.default) or (
        node.target is prims.convert_element_type.default and value.dtype in FLOATS
    ):
        return product_at(args[0], like)
    if node.target in (aten.mul.Tensor, aten.eq.Tensor):
        first, second = (product_at(factor, like) for factor in args)
        if not (first and second) or (first.ties and second.ties):
            return None
        if node.target is aten.mul.Tensor:
            return Product(first.rows + second.rows, first.weights + second.weights, first.ties + second.ties)
        is_exact = all(is_exact_product(side, value_of(own)) for side, own in zip((first, second), args, strict=True))
        return Product(ties=(first, second)) if is_exact else None
    rows = _rows_at(node)
    return Product((rows,)) if rows and value.dtype in FLOATS else None


def is_exact_product(product: Product, like: Tensor) -> bool:
    """Whether Inductor's kernels and ours compute the same bits for it, so that either can find its ties."""
    is_simple = len(product.rows) == 1 and len(product.weights) <= 1 and not product.ties
    return is_simple and like.dtype.itemsize >= 4 and all(value_of(node).dtype == like.dtype for node in product.nodes)


def _rows_at(node: Node) -> Rows | None:
    args: Any = node.args
    index = None
    if node.target in READS:
        index = _first_axis(args[1])
    elif node.target is aten.embedding.default:
        index = _vector(args[1], wraps=False)
    elif node.target is aten.gather.default and _is_first(*args[:2]):
        index = _expanded(args[2], value_of(node))
    is_whole = index and are_same_sizes(value_of(args[0]).shape[1:], value_of(node).shape[1:])
    return (
        Rows(args[0], index) if index and is_whole and value_of(index.vector).device == value_of(node).device else None
    )


def _is_first(tensor: Node, dim: Any) -> bool:
    return dim in (0, -value_of(tensor).dim())


def _first_axis(indices: list[Any]) -> Index | None:
    return _vector(indices[0], wraps=True) if all(index is None for index in indices[1:]) else None


def _vector(node: Any, wraps: bool) -> Index | None:
    value = value_of(node)
    return (
        Index(node, wraps) if isinstance(value, Tensor) and value.dim() == 1 and value.dtype in INDEX_DTYPES else None
    )


def _expanded(node: Any, like: Tensor) -> Index | None:
    """The vector v, if the node is v[:, None, ...] expanded to the shape of `like`."""
    if not are_same_sizes(value_of(node).shape, like.shape):
        return None
    while value_of(node).dim() > 1:
        if node.target not in (aten.expand.default, aten.repeat.default, *RESHAPES, *COPIES):
            return None
        source, shape = value_of(node.args[0]), value_of(node).shape
        adds_axes_in_front = node.target not in RESHAPES and source.dim() != len(shape)
        if adds_axes_in_front or not are_same_sizes(source.shape[:1], shape[:1]):
            return None
        node = node.args[0]
    return _vector(node, wraps=False)


def _identity(node: Any) -> Any:
    if isinstance(node, list | tuple):
        return tuple(map(_identity, node))
    if isinstance(node, Node) and node.target in VIEWS and not node.kwargs:
        return node.target, _identity(node.args)
    return node
