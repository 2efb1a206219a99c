"""How an access is divided among threads."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flag_gems.kernels.common import tiling
from flag_gems.kernels.common.access import Axis, walking_order
from flag_gems.kernels.gather import read
from flag_gems.kernels.scatter import update, write
from flag_gems.runtime.device import hardware
from flag_gems.runtime.plan import Int64

from ..accuracy_utils import assert_like_native, data, indices
from .test_engine import HERE, access

NUMBERS = st.integers(0, 2**31 - 1) | st.sampled_from([2**31 - 1, 2**30, 2**30 + 1])


@given(NUMBERS.filter(bool), NUMBERS)
def test_multiplying_divides(size, number):
    ((_, multiplier, shift),) = tiling.radices([size, 1]).leading
    assert -(2**31) <= multiplier < 2**31
    for dividend in (number, number // size * size, max(number // size * size - 1, 0)):
        assert (2 * dividend * (multiplier % 2**32) >> 32) >> shift == dividend // size


@pytest.mark.parametrize(("beyond", "steps"), [(0, 1), (1, tiling.STEPS)])
def test_both_sides_of_the_choice_to_take_steps(beyond, steps):
    assert tiling.tile(access(9, 1, tiling.SMALL * hardware(HERE).sms + beyond)).steps == steps


def test_a_fill_follows_the_table():
    """A table [2, 9, 5, 3] is filled at 7 indices of its second axis."""
    axes = Axis(2, 135, 0, (0,)), Axis(7, 0, 0, (1,)), Axis(5, 3, 0, (0,)), Axis(3, 1, 0, (0,))
    fill = access(9, 15, 7).with_scalar(Int64(0))._replace(axes=axes)
    assert [axis.size for axis in walking_order(fill)] == [15, 7, 2]


@pytest.mark.parametrize(("index_strides", "first_digit"), [((1, 0), 8), ((20, 1), 20)])
def test_a_transposed_table_is_read_in_patches_only_by_whole_rows(index_strides, first_digit):
    axes = Axis(10**6, 0, 20, index_strides[:1]), Axis(20, 99, 1, index_strides[1:])
    transposed = access(99, 1, 10**6)._replace(axes=axes)
    assert tiling.tile(transposed, reads=True).radices.leading[0].size == first_digit


LAYOUTS = {  # a table, the dim, and an index that expands to the values' shape
    "odd rows": lambda: (data((50, 45)), 0, indices(50, (37, 1)).expand(37, 45)),
    "transposed": lambda: (data((50, 21)).t(), 1, indices(50, (1, 77)).expand(21, 77)),
    "transposed, with its own indices": lambda: (data((50, 21)).t(), 1, indices(50, (21, 77))),
    "strips": lambda: (data((9, 70)), 0, indices(9, (19, 70))),
    "long lines": lambda: (data((11, 50)), 1, indices(50, (11, 1100))),
    "long lines of narrow rows": lambda: (data((11, 50, 3)), 1, indices(50, (11, 400, 3))),
    "only short axes": lambda: (data((3, 6, 5, 7, 3)), 2, indices(5, (3, 5, 9, 6, 2))),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sanitize
def test_large_tilings_reach_each_position_once(layout, replan):
    for module, name, value in [
        (tiling, "SMALL", 0),
        (tiling, "LONG_LINE", 1),
        (read, "STRIP", 16),
        (read, "L1_BYTES", 2**20 if layout == "strips" else 0),
        (write, "choose_strip", lambda *_: 16),
        (write, "CACHE_SHARE", 1),
        (update, "choose_strategy", lambda *_: "atomic"),
    ]:
        replan.setattr(module, name, value)
    table, dim, index = LAYOUTS[layout]()
    assert_like_native(torch.gather, table, dim, index)
    assert_like_native(torch.Tensor.scatter_add_, table, dim, index, data(index.shape) + 4)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 1, 0, 2)])
@pytest.mark.parametrize("dim", range(4))
@pytest.mark.sanitize
def test_large_fills_reach_each_position(order, dim, replan):
    replan.setattr(tiling, "SMALL", 0)
    table = data((6, 9, 7, 5))[:, :, 1:, :4].permute(order)
    assert_like_native(torch.Tensor.index_fill_, table, dim, indices(4, (3,)), 7)
