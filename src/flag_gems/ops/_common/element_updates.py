"""What the scatter operators share: elements of a source, or a scalar, go where an index says."""

from typing import Any

from ...kernels.scatter.reduce import Reduction, plan_reduce
from ...runtime.executor import planner
from ...runtime.fallback import final
from ...runtime.operand import Operand
from ...runtime.tracing import scalar_bits
from .aliasing import apart_from, check_disjoint, target_of
from .checks import check_operands, is_deterministic, wrap_dim, wraps_negatives
from .combining import KINDS, reduction_named
from .elements import access_elements, check_elements


@planner
def update_elements(
    name: str, inp: Operand, dim: int, index: Operand, src: Any, reduce: Any, include_self: bool, out: Any
) -> Operand:
    """Under the rules of the operator `name`, which also says whether it is in place. `src` may be a number."""
    source = src if isinstance(src, Operand) else None
    is_reduce = name.startswith("scatter_reduce")
    reduction = reduction_named(name, KINDS, inp.dtype, reduce, include_self) if is_reduce else Reduction(reduce)
    check_operands(name, inp, index, source)
    dim = wrap_dim(dim, inp)
    check_elements(name, inp, dim, index, source)
    if not is_reduce and reduce not in (None, "add", "multiply"):  # aten would only say that no overload takes it
        raise final(f"{name}(): reduce argument must be either add or multiply, but got {reduce!r}")
    values = src if isinstance(src, Operand) else scalar_bits(src if index.numel else 0, inp.dtype)
    target = target_of(name, inp, out, inputs=[index, source] if source else [index])
    values = apart_from(target, source) if source else values
    check_disjoint(target, index)
    if index.numel:
        wraps = source is not None and wraps_negatives(target)
        plan_reduce(reduction, access_elements(target, dim, index, values)._replace(wraps=wraps), is_deterministic())
    return target
