"""The one table of what we replace. Each function takes the arguments of its aten overloads as they come."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .ops._common import compressed, edges, repairs, sampled_blocks
from .ops._common.factors import spmm
from .ops.bsr import addmm, addmm_, addmv, baddbmm, baddbmm_, bmm, linear, matmul, mm
from .ops.coo import coalesce, sparse_add, sparse_mask
from .ops.csr import _sparse_mm_reduce_impl, _sparse_mm_reduce_impl_backward, sparse_sampled_addmm
from .ops.embedding import embedding, embedding_backward, embedding_dense_backward
from .ops.embedding_bag import (
    _embedding_bag,
    _embedding_bag_dense_backward,
    _embedding_bag_forward_only,
    _embedding_bag_per_sample_weights_backward,
)
from .ops.gather import gather, gather_backward
from .ops.index import index
from .ops.index_add import index_add, index_add_
from .ops.index_copy import index_copy, index_copy_
from .ops.index_fill import index_fill, index_fill_
from .ops.index_put import _index_put_impl_, index_put, index_put_
from .ops.index_reduce import index_reduce, index_reduce_
from .ops.index_select import index_select
from .ops.masked_scatter import masked_scatter, masked_scatter_
from .ops.masked_select import masked_scatter_backward, masked_select
from .ops.put import put, put_
from .ops.scatter import scatter, scatter_, scatter_add, scatter_add_
from .ops.scatter_reduce import scatter_reduce, scatter_reduce_
from .ops.take import take
from .runtime.device import device
from .runtime.entries import Shortcut
from .runtime.toolchain import refusing_failed_builds

BACKEND = (device.upper(),)
AUTOGRAD = (f"Autograd{device.upper()}",)
# PyTorch splits a composite into its parts at the autograd key, so a backend kernel alone would never see it.
COMPOSITE = (*AUTOGRAD, *BACKEND)
SPARSE = (f"SparseCsr{device.upper()}",)  # CSR, CSC, BSR and BSC
COO = (f"Sparse{device.upper()}",)


class Row(NamedTuple):
    overload: str
    function: Callable[..., Any]
    dispatch_keys: tuple[str, ...] = BACKEND
    skips_autograd: bool = False  # a composite that has a derivative of ours
    layouts: tuple[torch.layout, ...] = ()  # if given, a call passes by unless a tensor has one of these

    @property
    def is_planned(self) -> bool:
        return self in PLANNED or self in UNPUBLISHED_PLANNED

    @property
    def implementation(self) -> Callable[..., Any]:
        return self.function if self.is_planned else refusing_failed_builds(self.function)


# Their functions only call planners, so executor.cpp can run them without Python. See docs/plans.md.
PLANNED = (
    Row("gather", gather),
    Row("gather.out", gather),
    Row("gather_backward", gather_backward, COMPOSITE),
    Row("scatter.src", scatter),
    Row("scatter.src_out", scatter),
    Row("scatter.value", scatter),
    Row("scatter.value_out", scatter),
    Row("scatter.reduce", scatter),
    Row("scatter.reduce_out", scatter),
    Row("scatter.value_reduce", scatter),
    Row("scatter.value_reduce_out", scatter),
    Row("scatter_.src", scatter_),
    Row("scatter_.value", scatter_),
    Row("scatter_.reduce", scatter_),
    Row("scatter_.value_reduce", scatter_),
    Row("scatter_add", scatter_add),
    Row("scatter_add.out", scatter_add),
    Row("scatter_add_", scatter_add_),
    Row("index.Tensor", index),
    Row("index.Tensor_out", index),
    Row("index_put", index_put),
    Row("index_put_", index_put_),
    Row("_index_put_impl_", _index_put_impl_),
    Row("index_add", index_add),
    Row("index_add.out", index_add),
    Row("index_add_", index_add_),
    Row("index_select", index_select),
    Row("index_select.out", index_select),
    Row("embedding", embedding),
    Row("embedding_backward", embedding_backward, COMPOSITE),
    Row("embedding_dense_backward", embedding_dense_backward),
    Row("scatter_reduce.two", scatter_reduce),
    Row("scatter_reduce.two_out", scatter_reduce),
    Row("scatter_reduce_.two", scatter_reduce_),
    Row("index_reduce", index_reduce),
    Row("index_reduce.out", index_reduce),
    Row("index_reduce_", index_reduce_),
    Row("index_copy", index_copy),
    Row("index_copy.out", index_copy),
    Row("index_copy_", index_copy_),
    Row("index_fill.int_Scalar", index_fill),
    Row("index_fill.int_Tensor", index_fill),
    Row("index_fill_.int_Scalar", index_fill_),
    Row("index_fill_.int_Tensor", index_fill_),
    Row("take", take),
    Row("take.out", take),
    Row("put", put),
    Row("put_", put_),
    Row("_embedding_bag", _embedding_bag),
    Row("_embedding_bag_forward_only", _embedding_bag_forward_only),
    Row("_embedding_bag_dense_backward", _embedding_bag_dense_backward),
    Row("_embedding_bag_per_sample_weights_backward", _embedding_bag_per_sample_weights_backward),
    Row("mm", mm, SPARSE),
    Row("mm.out", mm, SPARSE),
    Row("addmm", addmm, SPARSE),
    Row("addmm.out", addmm, SPARSE),
    Row("addmm_", addmm_, SPARSE),
    Row("bmm", bmm, SPARSE),
    Row("bmm.out", bmm, SPARSE),
    Row("baddbmm", baddbmm, SPARSE),
    Row("baddbmm.out", baddbmm, SPARSE),
    Row("baddbmm_", baddbmm_, SPARSE),
    Row("matmul", matmul, SPARSE, skips_autograd=True),
    Row("matmul.out", matmul, SPARSE, skips_autograd=True),
    Row("linear", linear, SPARSE, skips_autograd=True),
    Row("masked_scatter", masked_scatter),
    Row("masked_scatter_", masked_scatter_),
    Row("masked_scatter_backward", masked_scatter_backward),
    Row("masked_select", masked_select),
    Row("masked_select.out", masked_select),
)

# Their functions launch kernels themselves, as `kernel[grid](...)`. `make new-op` adds its rows here.
PLAIN: tuple[Row, ...] = ()

REGISTRY = (*PLANNED, *PLAIN)

# Only contexts reach these. They take or return sparse tensors, for which samples and exports have no form.
UNPUBLISHED_PLANNED = (
    Row("addmv.out", addmv, SPARSE),
    Row("_coalesce", coalesce, COO),
    Row("sparse_mask", sparse_mask, COO, layouts=(torch.strided,)),
    Row("add.out", sparse_add, COO, layouts=(torch.strided,)),
)
UNPUBLISHED = (
    *UNPUBLISHED_PLANNED,
    Row("sparse_sampled_addmm", sparse_sampled_addmm, SPARSE),
    Row("_sparse_mm_reduce_impl", _sparse_mm_reduce_impl, SPARSE),
    Row("_sparse_mm_reduce_impl_backward", _sparse_mm_reduce_impl_backward, SPARSE),
)
OVERRIDDEN = (*REGISTRY, *UNPUBLISHED)

# Each is on while the operator that it stands under is. A cast to a sparse layout reaches the sparse key.
REPAIRS = {
    "mm": [
        Row("_to_copy", repairs.dense_gradient_of_a_cast, SPARSE, layouts=(torch.strided,)),
        Row("sparse_mask", repairs.gradient_in_stored_order, SPARSE, layouts=(torch.strided,)),
    ],
    "embedding": [Row("embedding_renorm_", repairs.renorm_of_a_strided_table)],
}

# Further names for filters and reports, each with the operators whose exclusion turns it off too.
EXTENSIONS = {
    **{row.function.__name__: {"mm"} for row in UNPUBLISHED if row.dispatch_keys == SPARSE},
    "coalesce": {"index_add_"},
    "sparse_add": {"index_add_"},
    "sparse_mask": {"index"},
    "torch_compile": {"index", "_index_put_impl_", "scatter_add"},
    "torch_geometric": {"index_select", "scatter_add_", "scatter_reduce_"},
}

# These serve callers in Python: sparse products' derivatives, the unpublished operators, and the sorts of `fused`.
SHORTCUTS = (
    Shortcut(spmm, "(Tensor left, Tensor right, Scalar alpha) -> Tensor", *SPARSE),
    Shortcut(compressed.sampled_dots, compressed.SAMPLED, *SPARSE),
    Shortcut(compressed.reduced_rows, compressed.REDUCED, *SPARSE),
    Shortcut(sampled_blocks.sampled_blocks, f"({sampled_blocks.SAMPLED}) -> Tensor", *SPARSE),
    Shortcut(edges.sorted_edges, f"({edges.SORTED}) -> Tensor", *BACKEND),
    Shortcut(edges.resorted_edges, f"({edges.SORTED}, Tensor earlier) -> Tensor", *BACKEND),
)

FUNCTIONS = tuple(dict.fromkeys(row.function for row in REGISTRY))
NAMES = tuple(function.__name__ for function in FUNCTIONS)
