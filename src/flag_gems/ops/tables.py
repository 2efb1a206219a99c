"""The planners beneath `EmbeddingBagCollection`, which has checked their arguments. All tensors are contiguous.

Kernels reach the tables through their addresses, so a call costs the same for any number of them. `like` is one of
the tables, and `sizes` are their `Extents`.
"""

import torch

from ..kernels.common.clear import zeroed_workspace
from ..kernels.common.features import Extents, Features
from ..kernels.gather.bags import BagResults, Bags, plan_bags
from ..kernels.sort.choice import plan_sort
from ..kernels.sort.rows import rows_of_index
from ..kernels.tables.idle_rows import plan_idle_rows
from ..kernels.tables.rules import EVERY_ROW, Rule, Targets
from ..kernels.tables.terms import Lookups, Terms, plan_dots, plan_terms
from ..kernels.tables.update import plan_table_update
from ..runtime.executor import planner
from ..runtime.fallback import UnsupportedError
from ..runtime.operand import Operand
from ..runtime.sizes import ceil_div, maximum
from ..runtime.tracing import INT32_LIMIT, as_contiguous, new, zeroed
from ._common.checks import check_operands

NAME = "embedding_bag_collection"


@planner
def pooled_tables(
    like: Operand,
    addresses: Operand,
    facts: Operand,
    sizes: list[int],
    ids: Operand,
    offsets: Operand,
    weights: Operand | None,
    trains: bool,
    has_means: bool,
) -> tuple[Operand, Operand, Operand]:
    """The result, each id's bag, and the size of each bag. The last two are empty unless a gradient needs them."""
    _check(like, ids, offsets, weights)
    extents, bags, where = Extents(*sizes), offsets.numel - 1, like.device
    if bags >= INT32_LIMIT:
        raise UnsupportedError("more bags than 31 bits can number")
    out = new((bags // extents.features, extents.width), like.dtype, where)
    bag_of = new((ids.numel if trains else 0,), torch.int32, where)
    bag_sizes = new((bags + 1 if trains and has_means else 0,), torch.int64, where)
    if not (ids.numel and bags):
        return zeroed(out), bag_of, bag_sizes
    features = Features(facts.pointer, addresses.pointer, out.shape[0], extents.width)
    # As wide as any table and as long, with the alignment that they all have.
    table = Operand((ceil_div(extents.largest, extents.granule), extents.widest), (extents.granule, 1), like.pointer)
    listed = ids.pointer, offsets.pointer, weights and weights.pointer, bags, ids.numel
    kept = {"bag_of": bag_of.pointer if trains else None, "sizes": bag_sizes.pointer if trains and has_means else None}
    plan_bags(
        Bags(table, *listed, has_last_offset=True, ends="exact", mode="sum", mean_width=extents.mean_width),
        BagResults(out.pointer, features=features, **kept),  # type: ignore[arg-type]
    )
    return out, bag_of, bag_sizes


@planner
def table_terms(
    gradient: Operand,
    facts: Operand,
    sizes: list[int],
    ids: Operand,
    bag_of: Operand,
    weights: Operand | None,
    bag_sizes: Operand,
) -> tuple[Operand, Operand]:
    """[3, ids], as `Terms.of` takes it, and the scales. Those are empty if all are 1."""
    _check(gradient, ids, weights)
    extents, length, has_means = Extents(*sizes), ids.numel, bag_sizes.numel > 0
    is_wide = maximum(extents.keys, gradient.numel) >= INT32_LIMIT
    listed = new((3, length), torch.int64 if is_wide else torch.int32, ids.device)
    scales = new((length if weights or has_means else 0,), torch.float32, ids.device)
    if length:
        means = bag_sizes.pointer if has_means else None
        lookups = Lookups(ids.pointer, bag_of.pointer, weights and weights.pointer, means, length)
        features = Features(facts.pointer, None, *gradient.shape)
        plan_terms(Terms.of(listed, scales if scales.numel else None), lookups, features, extents)
    return listed, scales


@planner
def table_dots(
    like: Operand,
    addresses: Operand,
    facts: Operand,
    sizes: list[int],
    ids: Operand,
    bag_of: Operand,
    gradient: Operand,
) -> Operand:
    """The gradient of the per-sample weights."""
    _check(like, ids, gradient)
    out = new((ids.numel,), torch.float32, like.device)
    if ids.numel:
        features = Features(facts.pointer, addresses.pointer, *gradient.shape)
        lookups = Lookups(ids.pointer, bag_of.pointer, None, None, ids.numel)
        plan_dots(out, gradient, like, lookups, features, Extents(*sizes))
    return out


@planner
def updated_tables(
    like: Operand,
    facts: Operand,
    sizes: list[int],
    listed: Operand,
    scales: Operand | None,
    gradient: Operand,
    name: str,
    numbers: list[float],
    seed: int,
) -> Operand:
    """Applies a `Rule` to the `Targets` that the facts describe. Returns what the rule "norm" finds, or nothing."""
    _check(like, listed, gradient)
    rule, length, extents = Rule(name, *numbers, seed), listed.shape[1], Extents(*sizes)  # type: ignore[arg-type, call-arg]
    powers = zeroed(new((length,), torch.float32, like.device)) if name == "norm" else None
    marks = zeroed_workspace(2 * (extents.keys // 2 + 1), torch.int8, like.device) if name in EVERY_ROW else None
    targets = Targets(like.pointer, facts.pointer, powers and powers.pointer, marks and marks.pointer)
    if length:
        plan_table_update(targets, rule, Terms.of(as_contiguous(listed), scales), gradient, extents)
    if marks and extents.keys:
        plan_idle_rows(targets, rule, gradient, extents)
    return powers or new((0,), torch.float32, like.device)


@planner
def sorted_keys(keys: Operand, bound: int) -> Operand:
    """[2, keys]: a stable sort of keys that are all below the bound, and where each came from."""
    check_operands(NAME, keys)
    if not keys.numel:
        return new((2, 0), torch.int32, keys.device)
    rows = rows_of_index(keys, bound)
    plan_sort(rows, out := new((2, keys.numel), rows.key_dtype, keys.device))
    return out


def _check(data: Operand, *others: Operand | None) -> None:
    check_operands(NAME, data, *others)
    if data.dtype == torch.float64:
        raise UnsupportedError(f"{data.dtype} data")
