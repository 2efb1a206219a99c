"""What the scatter operators share: elements of a source, or a scalar, go where an index says."""

from ...runtime.fallback import final
from ...runtime.operand import Operand
from ...runtime.scalars import Number
from ...runtime.tracing import scalar_bits
from .aliasing import apart_from, check_disjoint, check_writable, copy_for_update
from .checks import check_operands, wrap_dim, wraps_negatives
from .combining import Reduce, plan_combining
from .elements import access_elements, check_elements


def update_elements(
    name: str,
    inp: Operand,
    dim: int,
    index: Operand,
    src: Operand | Number,
    reduce: Reduce,
    in_place: bool,
    out: Operand | None,
) -> Operand:
    source = src if isinstance(src, Operand) else None
    check_operands(name, inp, index, source)
    dim = wrap_dim(dim, inp)
    check_elements(name, inp, dim, index, source)
    if reduce not in (None, "add", "multiply") and not callable(reduce):
        message = f"{name}(): reduce argument must be either add or multiply, but got {reduce!r}"
        raise final(RuntimeError(message))  # aten would only say that no overload takes it
    values = src if isinstance(src, Operand) else scalar_bits(src if index.numel else 0, inp.dtype)
    target = inp if in_place else copy_for_update(name, inp, out, inputs=[index, source] if source else [index])
    check_writable(target)
    values = apart_from(target, source) if source else values
    check_disjoint(target, index)
    if index.numel:
        wraps = source is not None and wraps_negatives(target)
        plan_combining(access_elements(target, dim, index, values)._replace(wraps=wraps), reduce)
    return target
