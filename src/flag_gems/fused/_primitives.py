"""The operators that `gather_reduce` is made of, as tracers see them. ops/_common/edges.py gives their formulas.

The sort is one of them, so that a compiled graph can share it among its layers.
"""

import contextlib
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import contexts, counts
from ..dispatch.overrides import count_fallback
from ..ops._common import edges
from ..registry import BACKEND
from ..runtime.compat import dispatcher
from ..runtime.fallback import UnsupportedError
from . import _unfused

logger = logging.getLogger("flag_gems.fused")

LIBRARY = torch.library.Library("flag_gems", "FRAGMENT")

Kernel = Callable[..., Tensor]


def by_heads(features: Tensor, axes: int) -> Tensor:
    """As [nodes, heads, columns], where the heads are the first `axes` of each node's features."""
    shape = features.shape
    return features.reshape(shape[0], math.prod(shape[1 : 1 + axes]), math.prod(shape[1 + axes :]))


def _can_plan() -> bool:
    if not contexts.can_run_kernels():
        return False
    contexts.is_quick_to_switch()  # which hands the planners to executor.cpp, once that is built
    return True


def sort(index: Tensor, size: int, planner: Kernel = edges.sorted_edges) -> Tensor:
    """It is only a part of other calls, so it is neither counted nor logged."""
    if _can_plan():
        with contextlib.suppress(UnsupportedError):
            return planner(index, size)
    return _unfused.sorted_edges(index, size)


def _counted(planner: Kernel, unfused: Kernel) -> Kernel:
    def gather_reduce(*arguments: Any) -> Tensor:
        if _can_plan():
            try:
                result = planner(*arguments)
            except UnsupportedError as reason:
                count_fallback(edges.NAME, reason, contexts.is_strict())
            else:
                counts.count((edges.NAME, None))
                logger.debug("GEMS GATHER_REDUCE")
                return result
        return unfused(*arguments)

    return gather_reduce


def _define(name: str, parameters: str, fake: Kernel, ours: Kernel, unfused: Kernel) -> Any:
    dispatcher.hide_from_compile(ours)
    LIBRARY.define(f"{name}({parameters}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    LIBRARY.impl(name, unfused, "CompositeExplicitAutograd")
    LIBRARY.impl(name, ours, *BACKEND)
    torch.library.register_fake(f"flag_gems::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.flag_gems, name).default


class Primitive(NamedTuple):
    """Two operators with the same kernels. A derivative puts Python on each call once more, even without gradients."""

    traced: Any  # _differentiable.py gives it one
    no_grad: Any


def _primitive(name: str, parameters: str, fake: Kernel) -> Primitive:
    unfused = getattr(_unfused, name)
    kernels = fake, _counted(getattr(edges, name), unfused), unfused
    return Primitive(*[_define(f"_{name}{ending}", parameters, *kernels) for ending in ("", "_no_grad")])


sorted_edges = _define(
    "_sorted_edges",
    edges.SORTED,
    lambda index, _: index.new_empty(2, index.shape[0], dtype=torch.int32),
    sort,
    _unfused.sorted_edges,
)
reduced_edges = _primitive(
    "reduced_edges", edges.REDUCED, lambda x, _w, _src, _dst, _by_dst, size, *_: x.new_empty(size, *x.shape[1:])
)
dotted_edges = _primitive(
    "dotted_edges", edges.DOTTED, lambda left, _right, src, *_: left.new_empty(src.shape[0], left.shape[1])
)
