"""Stand-ins for `smem`'s assembly, with which the interpreter runs the kernels around it."""

from dataclasses import replace

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from flag_gems.runtime import device
from flag_gems.runtime.compat import smem

_memory = np.empty(0, np.int32)


def _tensor(array, dtype):
    return tl.tensor(TensorHandle(array, dtype), tl.block_type(dtype, list(array.shape)))


def _slots(slots, width=1):
    assert (slots.handle.data >= 0).all()
    assert (slots.handle.data % width == 0).all()
    return slots.handle.data[:, None] + np.arange(width)


def base(size):
    global _memory
    _memory = np.full(int(size.handle.data.item()) // 4, 0x7FFF0000, np.int32)  # NaN, and a huge count
    return size


def clear_four(shared, slots, mask):
    _memory[_slots(slots, 4)[mask.handle.data]] = 0


def add(shared, slots, addends, mask, contended):
    live = mask.handle.data
    np.add.at(_memory.view(addends.handle.data.dtype), slots.handle.data[live], addends.handle.data[live])


def keep_largest(shared, slots, values, mask):
    np.maximum.at(_memory, slots.handle.data[mask.handle.data], values.handle.data[mask.handle.data])


def load_sum(shared, slots, dtype):
    dtype = getattr(dtype, "value", dtype)
    return _tensor(_memory.view(dtype.name.replace("fp", "float"))[_slots(slots)[:, 0]], dtype)


def load(shared, slots, vector):
    return _tensor(_memory.view(np.float32)[_slots(slots, int(vector))], tl.float32)


def load_int(shared, slots):
    return _tensor(_memory[_slots(slots)[:, 0]], tl.int32)


def store_int(shared, slots, values):
    _memory[_slots(slots)[:, 0]] = values.handle.data


def exchange(shared, slots, values, mask):
    found = np.zeros_like(values.handle.data)
    for lane in np.flatnonzero(mask.handle.data):
        found[lane], _memory[slots.handle.data[lane]] = _memory[slots.handle.data[lane]], values.handle.data[lane]
    return _tensor(found, tl.int32)


def insert(shared, slots, keys, mask, size):
    places, known = slots.handle.data.copy(), np.zeros_like(mask.handle.data)
    for lane in np.flatnonzero(mask.handle.data):
        while _memory[places[lane]] not in (0, keys.handle.data[lane]):
            places[lane] = (places[lane] + 1) % int(size)
        known[lane], _memory[places[lane]] = _memory[places[lane]] != 0, keys.handle.data[lane]
    return _tensor(places, tl.int32), _tensor(known, tl.int1)


def increment(shared, slots):
    np.add.at(_memory, _slots(slots)[:, 0], 1)


def thread_ids(threads):
    return tl.arange(0, threads)


def take_turns(shared, slots, bits):
    turns = np.empty(slots.handle.data.shape, np.int32)
    for thread, slot in enumerate(slots.handle.data):
        turns[thread] = _memory[slot]
        _memory[slot] += 1
    return _tensor(turns, tl.int32)


def install(monkeypatch):
    for_sums = clear_four, add, keep_largest, load_sum, load
    for stand_in in (base, *for_sums, load_int, store_int, exchange, insert, increment, thread_ids, take_turns):
        monkeypatch.setattr(smem, stand_in.__name__, stand_in)
    monkeypatch.setattr(device, "INTERPRETER", replace(device.INTERPRETER, smem_bytes=1 << 17))
