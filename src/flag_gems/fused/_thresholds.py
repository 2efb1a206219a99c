"""From which sizes the fused operators are faster than the code that they would replace."""

import math

import torch

from ..runtime.device import INTERPRETED, hardware
from ..runtime.operand import VECTOR_BYTES
from ..runtime.tracing import INT32_LIMIT

TERMS_AN_SM = 5 << 18  # with fewer, the host sets a layer's pace, and it takes longer over our calls
LEAST_EAGER_WIDTH, LEAST_COMPILED_WIDTH = 16, 64  # narrower rows don't repay the sort
HIDDEN_WIDTH = 128  # a narrower layer is taken to follow ones as wide, which keep the card busy
LEAST_DETERMINISTIC_TERMS = 1 << 24
LEAST_SHARED_EDGES = 1 << 20  # with fewer, the host takes longer to look a sort up than the card to repeat it
LEAST_LOOPED_RELATIONS = 2  # from which a loop over them takes the host longer than our calls do
FEW_DESTINATIONS = 1024  # more elements spread over enough of the cache's slices to take whole rows at full speed
LONG_QUEUE = 4096  # atomics for each row, from which we are twice as fast
# Inductor's atomics must outlast the host's time for the smallest compiled step, to which our call adds. That takes
# this many for one sector, grows with the root of the sectors, and levels off once they keep all of the cache busy.
LEAST_REQUESTS, ENOUGH_REQUESTS = 1 << 18, 1 << 24
SUMS_A_SECTOR = 8
MOST_SPARE_ELEMENTS = 1 << 27  # that a fused layer may hold whatever the unfused one would
NOTHING_TO_DO = "Nothing needs changing."
BY_HAND = "If a layer sums weighted rows of its neighbours, it can call flag_gems.fused.gather_reduce itself."


def least_eager_edges(width: int, where: torch.device) -> tuple[int | None, str]:
    """None if no number is enough."""
    if width < LEAST_EAGER_WIDTH and not INTERPRETED:
        return None, f"rows of under {LEAST_EAGER_WIDTH} features are faster unfused. {NOTHING_TO_DO}"
    least = 0 if INTERPRETED else math.ceil(TERMS_AN_SM * hardware(where).sms / max(width, HIDDEN_WIDTH))
    return least, f"graphs of under {least:,} edges are faster unfused at its width. {NOTHING_TO_DO}"


def why_relations_are_too_few(edges: int, terms_an_edge: int, looped: int, where: torch.device) -> str | None:
    """The layer's own code loops over `looped` relations, and writes that many terms for each edge."""
    if INTERPRETED or looped >= LEAST_LOOPED_RELATIONS or torch.compiler.is_compiling():
        return None
    least, reason = least_eager_edges(max(terms_an_edge, HIDDEN_WIDTH), where)
    return reason if edges < (least or 0) else None


def why_relations_stay_apart(rows: int, their_rows: int, width: int) -> str | None:
    """A fused relational layer holds a row for each node and relation."""
    if rows * width > MOST_SPARE_ELEMENTS and (rows > 2 * their_rows or rows >= INT32_LIMIT // 2):
        return f"a row for each node and relation would take more memory than the layer does now. {NOTHING_TO_DO}"
    return None


def why_compiled_fusing_loses(edges: int, rows: int, width: int, itemsize: int, where: torch.device) -> str | None:
    """Inductor fuses these into one kernel with atomics. We win on the terms that share a row of the result."""
    if INTERPRETED:
        return None
    if torch.are_deterministic_algorithms_enabled():  # it then writes out the terms, and PyTorch sorts them
        least = LEAST_DETERMINISTIC_TERMS / width
    else:
        card = hardware(where)
        # Atomics that stay in the cache are twice as fast, and without vectors we are no faster than those.
        is_cached = 2 * rows * width * itemsize <= card.cache_bytes
        if width < LEAST_COMPILED_WIDTH or (is_cached and width * itemsize % VECTOR_BYTES):
            return f"Inductor's own kernel is as fast on rows of width {width}. {NOTHING_TO_DO}"
        least = rows + (1 + is_cached) * TERMS_AN_SM * card.sms / width
    return (
        f"Inductor's own kernel is faster under about {float(f'{least:.2g}'):,.0f} edges. {NOTHING_TO_DO}"
        if edges < least
        else None
    )


def crowding_repays(picks: int, rows: int, width: int, is_transposed: bool) -> bool:
    """Whether Inductor's atomics queue for longer than we take to write the terms out and sum them.

    The cache takes one request for neighbours in a row, but one for each term if the terms lie column by column.
    """
    if torch.are_deterministic_algorithms_enabled():  # Inductor then calls the sorted sum, which is ours in a context
        return False
    is_scattered = is_transposed or width == 1
    requests = picks * width if is_scattered else picks
    sectors = rows * (math.ceil(width / SUMS_A_SECTOR) if is_scattered else 1)
    least = max(LONG_QUEUE * rows, min(LEAST_REQUESTS * math.sqrt(sectors), ENOUGH_REQUESTS))
    return (is_scattered or rows * width <= FEW_DESTINATIONS) and requests >= least
