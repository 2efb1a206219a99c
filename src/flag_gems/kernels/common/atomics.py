"""Atomic updates for every dtype, built from the few that hardware has."""

import triton
import triton.language as tl

from .access import vectors
from .dtypes import widen
from .reductions import combine


@triton.jit
def add_atomically(
    base: tl.tensor, offsets: tl.tensor, addends: tl.tensor, mask: tl.tensor, span: tl.tensor
) -> tl.tensor:
    """base[offsets] += addends, for lanes that are not neighbours. `base` has `span` elements.

    Returns the values that it found.
    """
    if addends.dtype.primitive_bitwidth == 16:
        # A lone 16-bit add is a compare-and-swap loop, so add to the aligned pair, with -0.0 for the other half.
        half = (offsets + (base.to(tl.int64) >> 1).to(tl.int32)) & 1
        first = offsets - half
        paired = (first >= 0) & (first + 1 < span)
        bits = addends.to(tl.int16, bitcast=True)
        pair = tl.where(half[:, None] == tl.arange(0, 2)[None, :], bits[:, None], -0x8000).to(tl.int16)
        pair = pair.to(addends.dtype, bitcast=True)
        low, high = tl.split(
            tl.atomic_add(vectors(base + first, 2), pair, mask=(mask & paired)[:, None], sem="relaxed")
        )
        found = tl.where(half == 0, low, high)
        if ((base.to(tl.int64) >> 1) | span) & 1:
            found = tl.where(paired, found, tl.atomic_add(base + offsets, addends, mask=mask & ~paired, sem="relaxed"))
    else:
        found = tl.atomic_add(base + offsets, addends, mask=mask, sem="relaxed")
    return found


@triton.jit
def update_extreme(places: tl.tensor, operands: tl.tensor, mask: tl.tensor, REDUCE: tl.constexpr) -> None:
    """The atomic "max" or "min" of 32-bit or 64-bit values. Most terms change nothing, so they are compared first."""
    BITS: tl.constexpr = tl.core.get_int_dtype(operands.dtype.primitive_bitwidth, True)
    old = tl.load(places, mask=mask, cache_modifier=".cg")
    bits = combine(old, operands, REDUCE).to(BITS, bitcast=True)
    mask &= bits != old.to(BITS, bitcast=True)
    if operands.dtype.is_floating():
        # A NaN that is there is left alone, and a new one gets the bits that win every integer comparison.
        mask &= old == old
        bits = tl.where(operands != operands, BITS.get_int_max_value() if REDUCE == "max" else -1, bits)
        # Negative floats are ordered like unsigned integers, backwards.
        UNSIGNED: tl.constexpr = tl.core.get_int_dtype(BITS.primitive_bitwidth, False)
        unsigned = places.to(tl.pointer_type(UNSIGNED), bitcast=True)
        if REDUCE == "max":
            tl.atomic_min(unsigned, bits.to(UNSIGNED, bitcast=True), mask=mask & (bits < 0), sem="relaxed")
        else:
            tl.atomic_max(unsigned, bits.to(UNSIGNED, bitcast=True), mask=mask & (bits < 0), sem="relaxed")
        mask &= bits >= 0
    if REDUCE == "max":
        tl.atomic_max(places.to(tl.pointer_type(BITS), bitcast=True), bits, mask=mask, sem="relaxed")
    else:
        tl.atomic_min(places.to(tl.pointer_type(BITS), bitcast=True), bits, mask=mask, sem="relaxed")


@triton.jit
def update_by_swapping(
    base: tl.tensor, offsets: tl.tensor, operands: tl.tensor, mask: tl.tensor, REDUCE: tl.constexpr, PTX: tl.constexpr
) -> None:
    """Combines base[offsets] with operands, by compare-and-swap on the aligned word that holds each element."""
    DTYPE: tl.constexpr = base.dtype.element_ty
    WIDTH: tl.constexpr = DTYPE.primitive_bitwidth
    BITS: tl.constexpr = tl.core.get_int_dtype(WIDTH, False)
    WORD: tl.constexpr = tl.uint64 if WIDTH == 64 else tl.uint32
    # atomic_cas has no mask. A lane with nothing to do swaps a word of the tensor for itself.
    address = (base + tl.where(mask, offsets, 0)).to(tl.int64)
    spare_bytes = address & (WORD.primitive_bitwidth // 8 - 1)
    words = (address - spare_bytes).to(tl.pointer_type(WORD))
    shift = (spare_bytes * 8).to(WORD)
    seen = tl.load(words, mask=mask, other=0)
    waiting = mask
    while tl.max(waiting.to(tl.int32)) > 0:
        old_bits = (seen >> shift).to(BITS)
        old = widen(old_bits.to(DTYPE, bitcast=True))
        new = combine(old, widen(operands), REDUCE)
        changed_bits = old_bits ^ new.to(DTYPE).to(BITS, bitcast=True)
        if REDUCE == "max" or REDUCE == "min":  # what cannot beat a stale extreme cannot beat the current one
            waiting &= changed_bits != 0
        wanted = tl.where(waiting, seen ^ (changed_bits.to(WORD) << shift), seen)
        found = swap_if(waiting, words, seen, wanted) if PTX else tl.atomic_cas(words, seen, wanted, sem="relaxed")
        waiting = waiting & (found != seen)
        seen = found


@triton.jit
def swap_if(mask: tl.tensor, words: tl.tensor, seen: tl.tensor, wanted: tl.tensor) -> tl.tensor:  # pragma: no cover
    """atomic_cas with a mask, which spares the finished lanes' swaps: most of them, if indices repeat. NVIDIA only."""
    WIDE: tl.constexpr = seen.dtype == tl.uint64
    SWAP: tl.constexpr = "atom.relaxed.gpu.global.cas.b64" if WIDE else "atom.relaxed.gpu.global.cas.b32"
    CODE: tl.constexpr = "{ .reg .pred on; setp.ne.b32 on, $4, 0; @on " + SWAP + " $0, [$1], $2, $3; }"
    operands = [words.to(tl.int64), seen, wanted, mask.to(tl.int32)]
    found = tl.inline_asm_elementwise(CODE, "=l,l,l,l,r" if WIDE else "=r,l,r,r,r", operands, seen.dtype, False, 1)
    return tl.where(mask, found, seen)
