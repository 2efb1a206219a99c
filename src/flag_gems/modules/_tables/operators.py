"""The passes over all tables. Each runs our kernels, or else its counterpart in plain.py."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ...dispatch.own_operators import define, with_fallback
from ...kernels.tables.rules import Rule
from ...ops import tables as planners
from ...runtime.compat.tensors import assert_on_device, is_subclass_like
from ...runtime.device import device
from ...runtime.fallback import UnsupportedError
from . import plain
from .layout import Layout

_TABLES = "Tensor like, Tensor addresses, Tensor facts, int[] sizes"
_SCHEMAS = {
    planners.pooled_tables: f"_pooled_tables({_TABLES}, Tensor ids, Tensor offsets, Tensor? weights, bool trains, "
    "bool has_means) -> (Tensor, Tensor, Tensor)",
    planners.table_terms: "_table_terms(Tensor gradient, Tensor facts, int[] sizes, Tensor ids, Tensor bag_of, "
    "Tensor? weights, Tensor bag_sizes) -> (Tensor, Tensor)",
    planners.table_dots: f"_table_dots({_TABLES}, Tensor ids, Tensor bag_of, Tensor gradient) -> Tensor",
    planners.updated_tables: "_updated_tables(Tensor like, Tensor facts, int[] sizes, Tensor listed, Tensor? scales, "
    "Tensor gradient, str name, float[] numbers, int seed) -> Tensor",
    planners.sorted_keys: "_sorted_keys(Tensor keys, int bound) -> Tensor",
}
for _planner, _schema in _SCHEMAS.items():
    define(_schema, planner=_planner, name=planners.NAME, is_counted=False)


def either(ours: Callable[..., Any], stand_in: Callable[..., Any], is_counted: bool = True) -> Callable[..., Any]:
    """Both take the layout first."""
    on_our_device = with_fallback(ours, stand_in, planners.NAME, is_counted)
    return lambda layout, *rest: (on_our_device if layout.device.type == device else stand_in)(layout, *rest)


def _check_untraced(*tensors: Tensor | None) -> None:
    """A tracer would not see what the kernels reach through addresses."""
    if any(map(is_subclass_like, tensors)):
        raise UnsupportedError("a tensor subclass, a dispatch mode or a tracer")


def _described(layout: Layout, tables: Sequence[Tensor]) -> tuple[Any, ...]:
    return tables[0], layout.addresses_of(tables), layout.facts, layout.extents


def _pool(
    layout: Layout, tables: Sequence[Tensor], ids: Tensor, offsets: Tensor, weights: Tensor | None, trains: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and if it `trains`, each id's bag and for a mean each bag's size."""
    _check_untraced(ids, offsets, weights)
    if not ids.shape[0]:  # no kernel will read the offsets
        assert_on_device(~offsets.any(), plain.BAD_OFFSETS)
    return planners.pooled_tables(*_described(layout, tables), ids, offsets, weights, trains, layout.has_means)


def _list_terms(
    layout: Layout, gradient: Tensor, ids: Tensor, bag_of: Tensor, weights: Tensor | None, sizes: Tensor
) -> tuple[Tensor, Tensor]:
    """[3, ids] with the sorted keys, their places in the gradient and their tables; and their scales, or nothing."""
    _check_untraced(gradient, ids, weights)
    return planners.table_terms(gradient, layout.facts, layout.extents, ids, bag_of, weights, sizes)


def _dots(layout: Layout, tables: Sequence[Tensor], ids: Tensor, bag_of: Tensor, gradient: Tensor) -> Tensor:
    """The gradient of the per-sample weights."""
    _check_untraced(gradient, ids)
    return planners.table_dots(*_described(layout, tables), ids, bag_of, gradient)


def _sort(_: Layout, keys: Tensor, bound: int) -> Sequence[Tensor]:
    """As a stable `torch.sort` of keys below the bound, except that the results may be in int32."""
    _check_untraced(keys)
    return planners.sorted_keys(keys, bound).unbind()


def apply_rule(layout: Layout, like: Tensor, targets: Tensor, terms: Sequence[Any], rule: Rule) -> Tensor:
    """Has no counterpart here. `terms` are the results of `list_terms`, and the gradient."""
    _check_untraced(*terms)
    return planners.updated_tables(like, targets, layout.extents, *terms, rule.NAME, rule[1:-1], rule.seed)


pool = either(_pool, plain.pool)
list_terms = either(_list_terms, plain.list_terms, is_counted=False)
dots = either(_dots, plain.dots)
sort = either(_sort, lambda _, keys, _bound: keys.sort(stable=True), is_counted=False)
