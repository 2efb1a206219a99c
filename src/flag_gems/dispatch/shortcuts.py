"""Planners that our own Python code calls. As operators, they run in the C++ executor too."""

from ..ops.graph import edges, shared_sorts
from ..ops.segment_reduce import checked_lengths
from ..ops.sparse import csr_products, products, sampled_blocks
from ..registry import SPARSE
from .own_operators import define

_SAMPLED = "(Tensor sparse, Tensor left, Tensor right, Scalar beta, Scalar alpha) -> Tensor"
_REDUCED = "(Tensor sparse, Tensor dense, str reduce, bool finds_winners) -> (Tensor, Tensor)"

PRODUCTS = (
    define("spmm(Tensor left, Tensor right, Scalar alpha) -> Tensor", planner=products.spmm, keys=SPARSE),
    define(f"sampled_dots{_SAMPLED}", planner=csr_products.sampled_dots, keys=SPARSE),
    define(f"sampled_blocks{_SAMPLED}", planner=sampled_blocks.sampled_blocks, keys=SPARSE),
    define(f"reduced_rows{_REDUCED}", planner=csr_products.reduced_rows, keys=SPARSE),
)
define("resorted_edges(Tensor index, SymInt size, Tensor earlier) -> Tensor", planner=edges.resorted_edges)
# So that they can be steps of a plan.
define("_shared_sort(Tensor index, SymInt size) -> Tensor", shared_sorts.shared_sort)
define("_checked_lengths(Tensor faults, SymInt total) -> Tensor", checked_lengths)
