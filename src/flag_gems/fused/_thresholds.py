"""From which sizes `gather_reduce` is faster than the code that it would replace."""

import math

import torch
from torch import Tensor

from ..runtime.device import INTERPRETED, hardware
from ..runtime.operand import VECTOR_BYTES

TERMS_AN_SM = 5 << 18  # with fewer, the host sets a layer's pace, and it takes longer over our calls
LEAST_EAGER_WIDTH, LEAST_COMPILED_WIDTH = 16, 64  # narrower rows don't repay the sort
HIDDEN_WIDTH = 128  # a narrower layer is taken to follow ones as wide, which keep the card busy
LEAST_DETERMINISTIC_TERMS = 1 << 24


def eager_fusing_pays(x: Tensor, edges: int) -> bool:
    width = math.prod(x.shape[1:])
    terms = edges * max(width, HIDDEN_WIDTH)
    return INTERPRETED or (width >= LEAST_EAGER_WIDTH and terms >= TERMS_AN_SM * hardware(x.device).sms)


def compiled_fusing_pays(edges: int, rows: int, width: int, itemsize: int, where: torch.device) -> bool:
    """Inductor fuses these into one kernel with atomics. We win on the terms that share a row of the result."""
    if INTERPRETED:
        return True
    if torch.are_deterministic_algorithms_enabled():  # it then writes out the terms, and PyTorch sorts them
        return edges * width >= LEAST_DETERMINISTIC_TERMS
    card = hardware(where)
    # Atomics that stay in the cache are twice as fast, and without vectors we are no faster than those.
    is_cached = 2 * rows * width * itemsize <= card.cache_bytes
    if width < LEAST_COMPILED_WIDTH or (is_cached and width * itemsize % VECTOR_BYTES):
        return False
    return (edges - rows) * width >= (1 + is_cached) * TERMS_AN_SM * card.sms
