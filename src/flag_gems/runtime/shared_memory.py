"""An fp32 scratchpad in a program's shared memory, which Triton's language has no words for. NVIDIA only.

The launcher appends `Call.scratchpad` bytes to the shared memory that Triton allots for its own use. A kernel
must also reduce across its warps somewhere, so that Triton declares `global_smem`.
"""

import triton
import triton.language as tl

# None of this runs without a GPU: the interpreter has no inline assembly.


@triton.jit
def scratchpad(size: tl.tensor) -> tl.tensor:  # pragma: no cover
    """The address of the `size` bytes that the launcher appended."""
    end = tl.inline_asm_elementwise(
        "{ .reg .b32 total; mov.u32 $0, global_smem; mov.u32 total, %dynamic_smem_size; add.u32 $0, $0, total; }",
        "=r",
        [],
        tl.int32,
        is_pure=True,
        pack=1,
    )
    return end - size.to(tl.int32)


@triton.jit
def clear_four(pad: tl.tensor, slots: tl.tensor, mask: tl.tensor) -> None:  # pragma: no cover
    """Zeroes four slots from each of `slots`, which are multiples of four."""
    tl.inline_asm_elementwise(
        "{ .reg .pred on; setp.ne.b32 on, $2, 0; @on st.shared.v4.b32 [$1], {0, 0, 0, 0}; }",
        "=r,r,r",
        [pad + 4 * slots.to(tl.int32), mask.to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def add(pad: tl.tensor, slots: tl.tensor, addends: tl.tensor, mask: tl.tensor) -> None:  # pragma: no cover
    """pad[slots] += addends, atomically.

    Each add is a compare-and-swap loop, so lanes that collide take turns. When many of a warp's lanes share
    its first lane's slot, they are summed by shuffles instead.
    """
    tl.inline_asm_elementwise(
        """{
        .reg .pred on, peer, few;
        .reg .b32 leader, peers, lane;
        .reg .f32 addend, total, other;
        mov.f32 addend, $2;
        setp.ge.s32 on, $1, 0;
        shfl.sync.idx.b32 leader, $1, 0, 31, -1;
        setp.eq.and.s32 peer, $1, leader, on;
        vote.sync.ballot.b32 peers, peer, -1;
        popc.b32 peers, peers;
        setp.lt.u32 few, peers, 4;
        @few bra.uni ADD;
        selp.f32 total, addend, 0f00000000, peer;
        shfl.sync.bfly.b32 other, total, 16, 31, -1; add.f32 total, total, other;
        shfl.sync.bfly.b32 other, total, 8, 31, -1; add.f32 total, total, other;
        shfl.sync.bfly.b32 other, total, 4, 31, -1; add.f32 total, total, other;
        shfl.sync.bfly.b32 other, total, 2, 31, -1; add.f32 total, total, other;
        shfl.sync.bfly.b32 other, total, 1, 31, -1; add.f32 total, total, other;
        selp.f32 addend, total, addend, peer;
        mov.u32 lane, %laneid;
        setp.ne.and.u32 peer, lane, 0, peer;
        xor.pred on, on, peer;
        ADD:
        @on red.shared.add.f32 [$1], addend;
        }""",
        "=r,r,f",
        [tl.where(mask, pad + 4 * slots.to(tl.int32), -1), addends.to(tl.float32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def load(pad: tl.tensor, slots: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:  # pragma: no cover
    """[n, VECTOR]: the 1, 4 or 8 slots from each of `slots`, which are multiples of VECTOR."""
    addresses = pad + 4 * slots.to(tl.int32)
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
def _load_four(addresses: tl.tensor) -> tl.tuple:  # pragma: no cover
    return tl.inline_asm_elementwise(
        "ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];",
        "=f,=f,=f,=f,r",
        [addresses],
        (tl.float32, tl.float32, tl.float32, tl.float32),
        is_pure=False,
        pack=1,
    )
