"""Removes the branches that an export never takes, and with them all PTX."""

import ast

# Conditions, and calls that stand alone, by their source.
KNOWN = {
    "data.device.type != device": False,  # upstream registers for one device
    "suits_radix_sort(rows.length, card)": False,
    "into is not None": False,
    "stale is not None": False,
    "ties[0] is not None": False,
    "scanning_pays(rows)": False,
    "private_sums_pay(access)": False,
    "private_sums_pay(twin)": False,
    "private_sums_pay(access, mean, reduction.old)": False,
    "private_sums_pay(access, old='absent')": False,
    "strategy == 'private'": False,
    "_can_group(access)": False,
    "_groups_beat_atomics(access)": False,
    "strategy == 'grouped'": False,
    "strategy == 'merged'": False,
    "merged": False,
    "MERGES_ALL": False,
    "merges is not None": False,
    "SHARED": False,
    "shared is None": True,
    "PTX": False,
}
NEEDLESS_CALLS = ("launch_dependents", "wait_for_primary", "follow_primary", "merged = tile_merged")
DROPPED = b"# dropped\n"  # holds the place of a line


def folded(source: str) -> str:
    """What stays keeps its line, for the tool's messages."""
    for node in ast.walk(ast.parse(source)):
        kept: list[ast.stmt] | ast.expr
        if isinstance(node, ast.If | ast.IfExp) and (truth := _truth_of(node.test)) is not None:
            kept = node.body if truth else node.orelse
        elif isinstance(node, ast.Expr | ast.Assign) and ast.unparse(node).partition("(")[0] in NEEDLESS_CALLS:
            kept = []
        else:
            continue
        return folded(_replaced(source, node, kept))
    return source


def _truth_of(test: ast.expr) -> bool | None:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return None if (truth := _truth_of(test.operand)) is None else not truth
    if isinstance(test, ast.BoolOp):
        decisive = isinstance(test.op, ast.Or)
        return decisive if decisive in map(_truth_of, test.values) else None
    return KNOWN.get(ast.unparse(test))


def _replaced(source: str, node: ast.stmt | ast.expr, kept: list[ast.stmt] | ast.expr) -> str:
    lines, first, last = source.encode().splitlines(keepends=True), node.lineno - 1, node.end_lineno or 0
    if isinstance(kept, ast.expr):
        line = lines[first][: node.col_offset] + ast.unparse(kept).encode() + lines[last - 1][node.end_col_offset :]
        lines[first:last] = [line, *[DROPPED] * (last - first - 1)]
    else:
        stays = range(kept[0].lineno - 1, kept[-1].end_lineno or 0) if kept else range(0)
        indent = kept[0].col_offset - node.col_offset if kept else 0
        lines[first:last] = [lines[n][indent:] or b"\n" if n in stays else DROPPED for n in range(first, last)]
    return b"".join(lines).decode()
