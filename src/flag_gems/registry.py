"""The one table of what we replace. Each function takes the arguments of its aten overloads as they come."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .ops._common.plain import guarded
from .ops.coo import coalesce, sparse_add, sparse_mask
from .ops.embedding import embedding, embedding_backward, embedding_dense_backward
from .ops.embedding_bag import (
    _embedding_bag,
    _embedding_bag_dense_backward,
    _embedding_bag_forward_only,
    _embedding_bag_per_sample_weights_backward,
)
from .ops.embedding_renorm_ import embedding_renorm_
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
from .ops.sampled_addmm import sparse_sampled_addmm
from .ops.scatter import scatter, scatter_, scatter_add, scatter_add_
from .ops.scatter_reduce import scatter_reduce, scatter_reduce_
from .ops.segment_reduce import _segment_reduce_backward, segment_reduce
from .ops.sparse.repairs import dense_gradient_of_a_cast, gradient_in_stored_order
from .ops.sparse_mm import addmm, addmm_, addmv, baddbmm, baddbmm_, bmm, linear, matmul, mm
from .ops.sparse_mm_reduce import _sparse_mm_reduce_impl, _sparse_mm_reduce_impl_backward
from .ops.take import take
from .runtime.device import device
from .runtime.toolchain import refusing_failed_builds

BACKEND = (device.upper(),)
AUTOGRAD = (f"Autograd{device.upper()}",)
# PyTorch splits a composite into its parts at the autograd key, so a backend kernel alone would never see it.
COMPOSITE = (*AUTOGRAD, *BACKEND)
SPARSE = (f"SparseCsr{device.upper()}",)  # CSR, CSC, BSR and BSC
COO = (f"Sparse{device.upper()}",)
DENSE = (torch.strided,)
EXPERTS = "dispatch_tokens", "combine_tokens", "expert_linear"


class Row(NamedTuple):
    name: str  # by which filters turn it on and reports count it
    function: Any = None  # an adapter to another library has none, and nor has an operator of our own
    overload_names: str = "default"
    keys: tuple[str, ...] = BACKEND
    # Whether the function only passes its arguments to planners, so that the C++ executor can run it without Python.
    is_planned: bool = True
    skips_autograd: bool = False  # a composite that has a derivative of ours
    layouts: tuple[torch.layout, ...] = ()  # if given, a call passes by unless a tensor has one of these
    aten_name: str = ""  # if it is not `name`
    # If given, only contexts reach it, and excluding one of these turns it off too.
    follows: tuple[str, ...] = ()
    is_repair: bool = False  # of a call that PyTorch gets wrong; it is not counted
    is_own: bool = False  # it needs no context, so it is on unless one excludes it

    @property
    def overloads(self) -> list[str]:
        """As in "gather.out"."""
        return [
            f"{self.aten_name or self.name}.{name}".removesuffix(".default") for name in self.overload_names.split()
        ]

    @property
    def is_public(self) -> bool:
        """Whether it has a function in `flag_gems`, and samples."""
        return not (self.follows or self.is_repair or self.is_own)

    @property
    def implementation(self) -> Callable[..., Any]:
        if self.is_planned:
            return self.function
        function = refusing_failed_builds(self.function)
        return guarded(function, self.keys == COMPOSITE) if self.is_public else function


REGISTRY = (
    Row("gather", gather, "default out"),
    Row("gather_backward", gather_backward, "default", COMPOSITE),
    Row("scatter", scatter, "src src_out value value_out reduce reduce_out value_reduce value_reduce_out"),
    Row("scatter_", scatter_, "src value reduce value_reduce"),
    Row("scatter_add", scatter_add, "default out"),
    Row("scatter_add_", scatter_add_),
    Row("index", index, "Tensor Tensor_out"),
    Row("index_put", index_put),
    Row("index_put_", index_put_),
    Row("_index_put_impl_", _index_put_impl_),
    Row("index_add", index_add, "default out"),
    Row("index_add_", index_add_),
    Row("index_select", index_select, "default out"),
    Row("embedding", embedding),
    Row("embedding_backward", embedding_backward, "default", COMPOSITE),
    Row("embedding_dense_backward", embedding_dense_backward),
    Row("scatter_reduce", scatter_reduce, "two two_out"),
    Row("scatter_reduce_", scatter_reduce_, "two"),
    Row("index_reduce", index_reduce, "default out"),
    Row("index_reduce_", index_reduce_),
    Row("index_copy", index_copy, "default out"),
    Row("index_copy_", index_copy_),
    Row("index_fill", index_fill, "int_Scalar int_Tensor"),
    Row("index_fill_", index_fill_, "int_Scalar int_Tensor"),
    Row("take", take, "default out"),
    Row("put", put),
    Row("put_", put_),
    Row("_embedding_bag", _embedding_bag),
    Row("_embedding_bag_forward_only", _embedding_bag_forward_only),
    Row("_embedding_bag_dense_backward", _embedding_bag_dense_backward),
    Row("_embedding_bag_per_sample_weights_backward", _embedding_bag_per_sample_weights_backward),
    Row("mm", mm, "default out", SPARSE),
    Row("addmm", addmm, "default out", SPARSE),
    Row("addmm_", addmm_, "default", SPARSE),
    Row("bmm", bmm, "default out", SPARSE),
    Row("baddbmm", baddbmm, "default out", SPARSE),
    Row("baddbmm_", baddbmm_, "default", SPARSE),
    Row("matmul", matmul, "default out", SPARSE, skips_autograd=True),
    Row("linear", linear, "default", SPARSE, skips_autograd=True),
    Row("masked_scatter", masked_scatter),
    Row("masked_scatter_", masked_scatter_),
    Row("masked_scatter_backward", masked_scatter_backward),
    Row("masked_select", masked_select, "default out"),
    Row("embedding_renorm_", embedding_renorm_),
    Row("segment_reduce", segment_reduce),
    Row("_segment_reduce_backward", _segment_reduce_backward),
    # `make new-op` adds its row above this line.
    Row("addmv", addmv, "out", SPARSE, follows=("mm",)),
    *[
        Row(function.__name__, function, keys=SPARSE, is_planned=False, follows=("mm",))
        for function in (sparse_sampled_addmm, _sparse_mm_reduce_impl_backward)
    ],
    Row(  # whose derivative is counted as that backward
        "_sparse_mm_reduce_impl",
        _sparse_mm_reduce_impl,
        keys=SPARSE,
        is_planned=False,
        follows=("mm", "_sparse_mm_reduce_impl_backward"),
    ),
    Row("coalesce", coalesce, keys=COO, aten_name="_coalesce", follows=("index_add_",)),
    Row("sparse_add", sparse_add, "out", COO, layouts=DENSE, aten_name="add", follows=("index_add_",)),
    Row("sparse_mask", sparse_mask, keys=COO, layouts=DENSE, follows=("index",)),
    # A cast to a sparse layout reaches the sparse key.
    Row("mm", dense_gradient_of_a_cast, keys=SPARSE, layouts=DENSE, aten_name="_to_copy", is_repair=True),
    Row("mm", gradient_in_stored_order, keys=SPARSE, layouts=DENSE, aten_name="sparse_mask", is_repair=True),
    Row("gather_reduce", is_own=True),
    Row("segment_softmax", is_own=True),
    Row("graph_attention", is_own=True),
    *[Row(name, is_own=True) for name in EXPERTS],
    Row("scatter_reduce_backward", is_own=True),
    Row("block_sparse_linear", is_own=True),
    Row("embedding_bag_collection", is_own=True),
    Row("torch_compile", follows=("index", "_index_put_impl_", "scatter_add", "gather_reduce")),
    Row(
        "torch_geometric",
        follows=("index_select", "scatter_add_", "scatter_reduce_", "gather_reduce", "graph_attention"),
    ),
    Row("transformers", follows=("index", *EXPERTS)),
)

PUBLIC = {row.name: row for row in REGISTRY if row.is_public}
NAMES = tuple(PUBLIC)
ALL_NAMES = tuple(dict.fromkeys(row.name for row in REGISTRY))
OWN_NAMES = frozenset(row.name for row in REGISTRY if row.is_own)
