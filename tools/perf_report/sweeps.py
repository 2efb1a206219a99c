"""Finds the sparsity at which a block size overtakes the dense product, in a table of benchmark/perf_bsr.py."""

import itertools
import re
from collections.abc import Iterable

from .records import Row

Curve = list[tuple[int, float]]  # percent of blocks that are empty, and our time over the dense product's


def curves(rows: Iterable[Row]) -> dict[str, Curve]:
    """For each block size. Empty unless the rows sweep the sparsity of one product."""
    found: dict[str, Curve] = {}
    shapes = set()
    for row in rows:
        match = re.fullmatch(r"(.*) (\d+x\d+) blocks, (\d+)% empty", row.detail)
        if not (match and row.rival_ms):
            return {}
        shapes.add(match[1])
        found.setdefault(match[2], []).append((int(match[3]), row.gems_ms / row.rival_ms))
    is_sweep = len(shapes) == 1 and all(len(curve) > 1 for curve in found.values())
    return {block: sorted(curve) for block, curve in found.items()} if is_sweep else {}


def break_even(curve: Curve) -> float | None:
    """Time falls about linearly with sparsity, so the crossing is interpolated. None if it lies outside the sweep."""
    for (before, slower), (after, faster) in itertools.pairwise(curve):
        if slower >= 1 > faster:
            return before + (after - before) * (slower - 1) / (slower - faster)
    return None
