"""32-bit slots in shared memory, which Triton's language has no words for. NVIDIA only.

The launcher appends a launch's `extra_smem` bytes to the shared memory that Triton allots for its own use. A kernel
must also reduce across its warps somewhere, so that Triton declares `global_smem`.

That symbol is Triton's own. It has run with Triton 3.6 and 3.9. On a release that `device.py` does not know,
`Hardware.smem_bytes` is 0, and planners choose kernels that do without.
"""

import triton
import triton.language as tl

# None of this runs without a GPU. For the interpreter, tests/emulated_smem.py has stand-ins.


@triton.jit
def _ptx(CODE: tl.constexpr, CONSTRAINTS: tl.constexpr, operands: tl.tuple) -> tl.tensor:  # pragma: no cover - PTX
    return tl.inline_asm_elementwise(CODE, CONSTRAINTS, operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def base(size: tl.tensor) -> tl.tensor:  # pragma: no cover - PTX
    """The address of the `size` bytes that the launcher appended."""
    END: tl.constexpr = "mov.u32 $0, global_smem; mov.u32 total, %dynamic_smem_size; add.u32 $0, $0, total;"
    end = tl.inline_asm_elementwise("{ .reg .b32 total; " + END + " }", "=r", [], tl.int32, is_pure=True, pack=1)
    return end - size.to(tl.int32)


@triton.jit
def clear_four(shared: tl.tensor, slots: tl.tensor, mask: tl.tensor) -> None:  # pragma: no cover - PTX
    """Zeroes four slots from each of `slots`, which are multiples of four."""
    _ptx(
        "{ .reg .pred on; setp.ne.b32 on, $2, 0; @on st.shared.v4.b32 [$1], {0, 0, 0, 0}; }",
        "=r,r,r",
        [shared + 4 * slots.to(tl.int32), mask.to(tl.int32)],
    )


def _add_floats(kind: str, shuffle: str) -> tl.constexpr:
    """Each add is a compare-and-swap loop, so lanes that collide take turns. If many share the first lane's slot, one
    butterfly joins those a power of two apart, as in sorted rows. Then, as long as many of the warp's remaining lanes
    share the first one's slot, they are summed by shuffles. Where slots are contended, the rest try one swap. Those
    that fail at one slot, which is likely a busy one, leave their terms to the last of them."""
    sum_of_peers = "".join(f"{shuffle.format(1 << level)} add.{kind} total, total, other;" for level in range(5))
    butterfly = "".join(
        f"""
        shfl.sync.bfly.b32 leader, slot, {1 << level}, 31, -1;
        {shuffle.format(1 << level)}
        setp.eq.s32 peer, leader, slot;
        @peer add.{kind} total, total, other;
        and.b32 first, lane, {1 << level};
        setp.ne.and.u32 peer, first, 0, peer;
        @peer mov.b32 slot, -1;"""
        for level in range(5)
    )
    fetch = shuffle.replace("bfly", "idx").replace("total", "addend").format("leader")
    bits = f"b{kind[1:]}"
    return tl.constexpr(f"""{{
        .reg .pred on, open, peer, few;
        .reg .b32 slot, first, leader, peers, lane, low, high;
        .reg .{kind} addend, total, other;
        .reg .{bits} seen, found;
        mov.b32 slot, $1;
        mov.{kind} addend, $2;
        setp.ge.s32 on, slot, 0;
        shfl.sync.idx.b32 leader, slot, 0, 31, -1;
        setp.eq.and.s32 peer, slot, leader, on;
        vote.sync.ballot.b32 peers, peer, -1;
        popc.b32 peers, peers;
        setp.lt.u32 few, peers, 4;
        @few bra.uni ADD;
        mov.u32 lane, %laneid;
        mov.{kind} total, addend;
        {butterfly}
        mov.{kind} addend, total;
        setp.ge.s32 on, slot, 0;
        mov.pred open, on;
        mov.u32 first, 0;
        NEXT:
        shfl.sync.idx.b32 leader, slot, first, 31, -1;
        setp.eq.and.s32 peer, slot, leader, open;
        vote.sync.ballot.b32 peers, peer, -1;
        popc.b32 peers, peers;
        setp.lt.u32 few, peers, 4;
        @few bra.uni ADD;
        selp.{kind} total, addend, 0.0, peer;
        {sum_of_peers}
        selp.{kind} addend, total, addend, peer;
        xor.pred open, open, peer;
        setp.ne.and.u32 peer, lane, first, peer;
        xor.pred on, on, peer;
        vote.sync.ballot.b32 first, open, -1;
        bfind.u32 first, first;
        bra.uni NEXT;
        ADD:
        setp.eq.b32 open, $3, 0;
        @open bra.uni RETRY;
        @on ld.volatile.shared.{bits} seen, [slot];
        mov.{bits} other, seen;
        add.{kind} total, other, addend;
        @on atom.shared.cas.{bits} found, [slot], seen, total;
        setp.ne.and.{bits} on, found, seen, on;
        vote.sync.any.pred open, on, -1;
        @!open bra.uni END;
        selp.b32 leader, slot, -1, on;
        match.any.sync.b32 peers, leader, -1;
        mov.u32 lane, %lanemask_gt;
        and.b32 lane, lane, peers;
        setp.eq.and.b32 on, lane, 0, on;
        mov.u32 lane, %lanemask_lt;
        and.b32 peers, peers, lane;
        selp.b32 peers, peers, 0, on;
        PEER:
        setp.ne.b32 peer, peers, 0;
        vote.sync.any.pred open, peer, -1;
        @!open bra.uni RETRY;
        bfind.u32 leader, peers;
        {fetch}
        @peer add.{kind} addend, addend, other;
        shl.b32 lane, 1, leader;
        @peer xor.b32 peers, peers, lane;
        bra.uni PEER;
        RETRY:
        @on red.shared.add.{kind} [slot], addend;
        END:
        }}""")


ADD_FP32 = _add_floats("f32", "shfl.sync.bfly.b32 other, total, {0}, 31, -1;")
ADD_FP64 = _add_floats(
    "f64",
    "mov.b64 {{low, high}}, total; shfl.sync.bfly.b32 low, low, {0}, 31, -1;"
    "shfl.sync.bfly.b32 high, high, {0}, 31, -1; mov.b64 other, {{low, high}};",
)
ADD_INT32 = tl.constexpr("{ .reg .pred on; setp.ge.s32 on, $1, 0; @on red.shared.add.u32 [$1], $2; }")
# Two halves and a carry, since the hardware adds only 32 bits without a loop.
ADD_INT64 = tl.constexpr("""{
    .reg .pred on;
    .reg .b32 low, high, old;
    setp.ge.s32 on, $1, 0;
    mov.b64 {low, high}, $2;
    mov.b32 old, 0;
    @on atom.shared.add.u32 old, [$1], low;
    add.cc.u32 old, old, low;
    addc.u32 high, high, 0;
    @on red.shared.add.u32 [$1 + 4], high;
    }""")


@triton.jit
def add(
    shared: tl.tensor, slots: tl.tensor, addends: tl.tensor, mask: tl.tensor, contended: tl.tensor
) -> None:  # pragma: no cover - PTX
    """shared[slots] += addends, atomically. Addends have 32 or 64 bits, and the slots here are as wide.

    `contended` is a scalar that says whether many warps add to the same slots for long. It changes only the speed.
    """
    operands = [tl.where(mask, shared + addends.dtype.primitive_bitwidth // 8 * slots.to(tl.int32), -1), addends]
    of_floats = [operands[0], addends, contended.to(tl.int32)]
    if addends.dtype == tl.float32:
        _ptx(ADD_FP32, "=r,r,f,r", of_floats)
    elif addends.dtype == tl.float64:
        _ptx(ADD_FP64, "=r,r,d,r", of_floats)
    elif addends.dtype == tl.int32:
        _ptx(ADD_INT32, "=r,r,r", operands)
    else:
        _ptx(ADD_INT64, "=r,r,l", operands)


@triton.jit
def keep_largest(shared: tl.tensor, slots: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:  # pragma: no cover
    """shared[slots] = max(itself, values), atomically, for int32."""
    _ptx(
        "{ .reg .pred on; setp.ge.s32 on, $1, 0; @on red.shared.max.s32 [$1], $2; }",
        "=r,r,r",
        [tl.where(mask, shared + 4 * slots.to(tl.int32), -1), values],
    )


@triton.jit
def load_sum(shared: tl.tensor, slots: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:  # pragma: no cover - PTX
    """What `add` has left in slots of DTYPE."""
    if DTYPE.primitive_bitwidth == 32:
        bits = load_int(shared, slots.to(tl.int32))
    else:
        addresses = shared + 8 * slots.to(tl.int32)
        bits = tl.inline_asm_elementwise("ld.volatile.shared.b64 $0, [$1];", "=l,r", [addresses], tl.int64, False, 1)
    return bits.to(DTYPE, bitcast=True)


@triton.jit
def load(shared: tl.tensor, slots: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:  # pragma: no cover - PTX
    """[n, VECTOR]: the 1, 4 or 8 slots from each of `slots`, which are multiples of VECTOR."""
    addresses = shared + 4 * slots.to(tl.int32)
    if VECTOR == 1:
        found = tl.inline_asm_elementwise("ld.shared.f32 $0, [$1];", "=f,r", [addresses], tl.float32, False, 1)
    elif VECTOR == 4:
        a, b, c, d = _load_four(addresses)
        found = tl.join(tl.join(a, c), tl.join(b, d))
    else:
        a, b, c, d = _load_four(addresses)
        e, f, g, h = _load_four(addresses + 16)
        found = tl.join(tl.join(tl.join(a, e), tl.join(c, g)), tl.join(tl.join(b, f), tl.join(d, h)))
    return tl.reshape(found, [slots.shape[0], VECTOR])


@triton.jit
def _load_four(addresses: tl.tensor) -> tl.tuple:  # pragma: no cover - PTX
    return tl.inline_asm_elementwise(
        "ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];",
        "=f,=f,=f,=f,r",
        [addresses],
        (tl.float32, tl.float32, tl.float32, tl.float32),
        is_pure=False,
        pack=1,
    )


@triton.jit
def load_int(shared: tl.tensor, slots: tl.tensor) -> tl.tensor:  # pragma: no cover - PTX
    return _ptx("ld.volatile.shared.b32 $0, [$1];", "=r,r", [shared + 4 * slots])


@triton.jit
def store_int(shared: tl.tensor, slots: tl.tensor, values: tl.tensor) -> None:  # pragma: no cover - PTX
    _ptx("st.shared.b32 [$1], $2;", "=r,r,r", [shared + 4 * slots, values])


@triton.jit
def exchange(
    shared: tl.tensor, slots: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> tl.tensor:  # pragma: no cover - PTX
    """Stores the values, and returns what each replaced."""
    return _ptx(
        "{ .reg .pred on; setp.ge.s32 on, $1, 0; mov.b32 $0, 0; @on atom.shared.exch.b32 $0, [$1], $2; }",
        "=&r,r,r",
        [tl.where(mask, shared + 4 * slots, -1), values],
    )


@triton.jit
def insert(
    shared: tl.tensor, slots: tl.tensor, keys: tl.tensor, mask: tl.tensor, SLOTS: tl.constexpr
) -> tl.tuple:  # pragma: no cover - PTX
    """Puts nonzero keys into a hash table of zeros, probing from `slots` on. SLOTS is a power of two.

    Returns each key's slot, and whether the key was there already.
    """
    slot, found = tl.inline_asm_elementwise(
        """{
        .reg .pred done;
        .reg .b32 place;
        mov.b32 $0, $3;
        mov.b32 $1, 0;
        setp.eq.b32 done, $4, 0;
        @done bra DONE;
        PROBE:
        mad.lo.s32 place, $0, 4, $2;
        atom.shared.cas.b32 $1, [place], 0, $4;
        setp.eq.b32 done, $1, 0;
        setp.eq.or.b32 done, $1, $4, done;
        @done bra DONE;
        add.s32 $0, $0, 1;
        and.b32 $0, $0, $5;
        bra PROBE;
        DONE:
        }""",
        "=&r,=&r,r,r,r,r",
        [shared, slots, tl.where(mask, keys, 0), tl.full(slots.shape, SLOTS - 1, tl.int32)],
        (tl.int32, tl.int32),
        is_pure=False,
        pack=1,
    )
    return slot, found != 0


@triton.jit
def increment(shared: tl.tensor, slots: tl.tensor) -> None:  # pragma: no cover - PTX
    """shared[slots] += 1, atomically."""
    _ptx("red.shared.add.u32 [$1], 1;", "=r,r", [shared + 4 * slots])


@triton.jit
def thread_ids(THREADS: tl.constexpr) -> tl.tensor:  # pragma: no cover - PTX
    """Each thread's own number, however Triton lays out the tensor."""
    return _ptx("mov.u32 $0, %tid.x;", "=r,r", [tl.arange(0, THREADS)])


@triton.jit
def take_turns(shared: tl.tensor, slots: tl.tensor, BITS: tl.constexpr) -> tl.tensor:  # pragma: no cover - PTX
    """Each thread reads and increments its slot, as if in the order of the threads.

    No two warps may share a slot, and within a warp the slots must differ in their low BITS bits alone.
    """
    peers = tl.full(slots.shape, -1, tl.int32)
    for bit in tl.static_range(BITS):
        peers = _ptx(
            """{
            .reg .pred set;
            .reg .b32 alike;
            setp.ne.b32 set, $2, 0;
            vote.sync.ballot.b32 alike, set, -1;
            @!set not.b32 alike, alike;
            and.b32 $0, $1, alike;
            }""",
            "=r,r,r",
            [peers, slots & (1 << bit)],
        )
    return _ptx(
        """{
        .reg .pred last;
        .reg .b32 lanes, turn, next;
        ld.volatile.shared.b32 turn, [$1];
        mov.u32 lanes, %lanemask_lt;
        and.b32 lanes, lanes, $2;
        popc.b32 lanes, lanes;
        add.u32 turn, turn, lanes;
        add.u32 next, turn, 1;
        mov.u32 lanes, %lanemask_gt;
        and.b32 lanes, lanes, $2;
        setp.eq.b32 last, lanes, 0;
        bar.warp.sync -1;
        @last st.volatile.shared.b32 [$1], next;
        bar.warp.sync -1;
        mov.u32 $0, turn;
        }""",
        "=r,r,r",
        [shared + 4 * slots, peers],
    )
