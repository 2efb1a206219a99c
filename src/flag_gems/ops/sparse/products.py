"""The planner of every product of a compressed tensor and a dense one."""

from typing import Any

import torch

from ...runtime.arguments import BLOCK_LAYOUTS, COMPRESSED_LAYOUTS, ELEMENT_LAYOUTS
from ...runtime.executor import planner
from ...runtime.fallback import UnsupportedError
from ...runtime.operand import Operand
from ...runtime.scalars import Number
from ...runtime.tracing import filled, mark_written
from .._common.aliasing import resize
from .bsr_products import Factor, block_product, check_destination
from .csr_products import element_product


def _check_layouts(name: str, left: Factor, right: Factor, *others: Factor | None) -> None:
    """One factor is compressed, and every other tensor is dense."""
    layouts = left.layout, right.layout
    # As in PyTorch, a composite splits a CSR product without batches up, so that `mm` or `addmm` counts it.
    is_split = name in ("matmul", "linear") and max(len(left.shape), len(right.shape)) <= 2
    covered = BLOCK_LAYOUTS if is_split else COMPRESSED_LAYOUTS
    if torch.strided not in layouts or not (layouts[0] in covered or layouts[1] in covered):
        raise UnsupportedError(f"{layouts[0]} @ {layouts[1]}")
    for other in others:
        if other is not None and other.layout != torch.strided:
            raise UnsupportedError(f"a {other.layout} input or out")


@planner
def multiply(
    name: str, left: Factor, right: Factor, bias: Any = None, beta: Number = 1, alpha: Number = 1, out: Any = None
) -> Operand:
    """alpha * left @ right + beta * bias, under the rules of the operator `name`. "linear" transposes `right`."""
    _check_layouts(name, left, right, bias, out)
    if left.layout in ELEMENT_LAYOUTS or right.layout in ELEMENT_LAYOUTS:
        result = element_product(name, left, right, bias, beta, alpha)
        if out:
            check_destination(name, result.shape, out, result)
    else:
        result = block_product(name, left, right, bias, beta, alpha, out)
    if out and result is not out:
        if out.shape != result.shape:
            resize(out, result.shape)
        filled(out, result)
    if out and name == "matmul":  # it skips the dispatcher's layer for in-place calls
        mark_written(out)
    return out or result


@planner
def spmm(left: Factor, right: Factor, alpha: Number) -> Operand:
    """alpha * left @ right, as `matmul` broadcasts it."""
    return multiply("spmm", left, right, None, 1, alpha)
