"""Many calls with ever-changing lengths, and running out of memory."""

import gc
import random
import tracemalloc
import weakref

import pytest
import torch
from torch.nn import functional

import flag_gems
from flag_gems.runtime.compat import compiler, interpreter

from ..accuracy_utils import DEVICE, aten, data, gems_assert_equal, indices
from ..blocks import blocks
from ..conftest import ALL_SAMPLES, ON_GPU, forget_plans

LONGEST, ROUNDS = 50_000, 1000 if ALL_SAMPLES else 200


@pytest.mark.usefixtures("either_executor", "unmeasured")
def test_10000_calls_compile_few_kernels_and_hold_no_memory(replan):
    """With a fifth of them in the interpreter, unless all samples are asked for."""
    table, index, src = data((64, 16)), indices(64, (LONGEST,)), data((LONGEST, 16))
    weight, offsets, variants = blocks((32, 16), (16, 16)), torch.zeros_like(index[:1]), set()
    calls = [
        lambda n: table[index[:n]],
        lambda n: table.index_add_(0, index[:n], src[:n]),
        lambda n: aten.embedding_dense_backward(src[:n], index[:n], 64, -1, False),
        lambda n: functional.embedding_bag(index[:n], table, offsets),
        lambda n: functional.linear(src[:n], weight),
    ]
    if not ON_GPU:  # the interpreter is too slow to run them, and compiles nothing
        replan.setattr(interpreter, "interpret", lambda variant, *_: variants.add(variant))

    def memory_after(rounds):
        for _ in range(rounds):
            for call in calls:
                call(random.randint(1, LONGEST))
        gc.collect()
        return tracemalloc.get_traced_memory()[0], torch.cuda.memory_allocated() if ON_GPU else 0

    loaded = len(compiler.loaded)
    tracemalloc.start()
    try:
        with flag_gems.use_gems(strict=True):
            full, later = memory_after(ROUNDS), memory_after(ROUNDS)
    finally:
        tracemalloc.stop()
    assert len(variants) + len(compiler.loaded) - loaded <= 30
    assert forget_plans() < 100
    assert later[0] < 1.1 * full[0]
    assert later[1] == full[1]


def test_running_out_of_memory_leaves_the_library_usable():
    table, index = data((4, 2**10)), indices(4, (3,))
    with flag_gems.use_gems(strict=True):
        with pytest.raises(torch.OutOfMemoryError if DEVICE == "cuda" else RuntimeError, match="memory"):
            table.index_select(0, index[:1].expand(2**35))
        found = table.index_select(0, index)
    gems_assert_equal(found, table[index])


@pytest.mark.usefixtures("either_executor")
def test_a_call_frees_its_tensors_without_the_collector():
    index = indices(9, (5,))
    with flag_gems.use_gems(strict=True):
        data((9, 4)).index_select(0, index)  # planning may leave garbage, once
        gc.disable()
        try:
            table = data((9, 4))
            watched = [weakref.ref(tensor) for tensor in (table, table.index_select(0, index))]
            del table
            assert [reference() for reference in watched] == [None, None]
        finally:
            gc.enable()
