"""masked_scatter and masked_select, beyond their samples: thresholds, aliasing and bad input."""

import pytest
import torch
import triton.language as tl

import flag_gems
from flag_gems.kernels.masked import ranks
from flag_gems.kernels.masked.ranks import BLOCK

from ..accuracy_utils import DEVICE, assert_like_native, aten, data, gems_assert_equal, run_python
from ..conftest import ON_GPU

pytestmark = [pytest.mark.masked_scatter, pytest.mark.masked_select]

CALLS = {
    "scatter": lambda x, mask, source: x.masked_scatter(mask, source),
    "scatter_": lambda x, mask, source: x.masked_scatter_(mask, source),
    "select": lambda x, mask, source: x.masked_select(mask),
    "backward": lambda x, mask, source: aten.masked_scatter_backward(x, mask, source.shape),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def mask_of(*shape, share=0.5):
    return torch.rand(shape, device=DEVICE) < share


@pytest.mark.sanitize
@every_call
@pytest.mark.parametrize(("blocks", "extra", "share"), [(0, 0, 1), (1, 0, 1), (1, 1, 0), (3, 5, 0.5), (9, 0, 2e-4)])
def test_lengths_around_a_block(call, blocks, extra, share):
    x = torch.arange(blocks * BLOCK.value + extra, device=DEVICE)
    assert_like_native(call, -x, mask_of(len(x), share=share), x)


@every_call
@pytest.mark.parametrize("extra", [-BLOCK.value, 0, 1])
def test_more_blocks_than_one_step_of_the_scan(call, extra, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(ranks, "SCAN_BLOCK", tl.constexpr(2))
    x = torch.arange(ranks.SCAN_BLOCK.value * BLOCK.value + extra, device=DEVICE)
    assert_like_native(call, -x, mask_of(len(x), share=0.99), x)


@pytest.mark.gpu
def test_ranks_past_2_to_the_31():
    length = 2**31 + 2**20 + 3
    source = torch.arange(251, dtype=torch.uint8, device=DEVICE).repeat(length // 251 + 1)[:length]
    mask = torch.ones(length, dtype=torch.bool, device=DEVICE).index_fill_(0, source[:1].long(), False)
    with flag_gems.use_gems(strict=True):
        spread = source.masked_scatter(mask, source)
        assert torch.equal(spread.masked_select(mask), source[:-1])
    assert torch.equal(spread[1:], source[:-1])


@every_call
def test_a_mask_that_is_misaligned_or_has_other_bytes_than_1(call):
    x, codes = data((2 * BLOCK.value + 9,)), (data((2 * BLOCK.value + 10,)) * 64).to(torch.int16).to(torch.uint8)[1:]
    expected = call(x.clone(), codes != 0, x + 9)
    with flag_gems.use_gems(strict=True):
        gems_assert_equal(call(x.clone(), codes.view(torch.bool), x + 9), expected)


def test_an_input_that_is_broadcast():
    for call in (CALLS["scatter"], CALLS["select"]):
        assert_like_native(call, data((5, 1)), mask_of(3, 1, 4), data((8, 9))[:, 1:])


def test_inputs_that_lie_in_the_destination_are_read_first():
    x, mask = torch.arange(3.0 * BLOCK.value, device=DEVICE), mask_of(3 * BLOCK.value)
    expected = x.masked_scatter(mask, x), mask.masked_scatter(mask, ~mask)
    with flag_gems.use_gems(strict=True):
        found = x.masked_scatter_(mask, x), mask.masked_scatter_(mask, ~mask)
    gems_assert_equal(torch.stack(found), torch.stack(expected))


def test_out_keeps_its_strides_or_is_resized():
    x, mask = data((3, 4)), torch.arange(12, device=DEVICE).view(3, 4) % 2 == 0
    assert_like_native(lambda x, mask, out: torch.masked_select(x, mask, out=out[::2]), x, mask, data((12,)))
    assert_like_native(lambda x, mask: torch.masked_select(x[0], mask[0], out=x[1, :2]), x, mask)
    with flag_gems.use_gems(strict=True), pytest.warns(UserWarning, match="was resized"):
        found = torch.masked_select(x, mask, out=data((2, 2)))
    gems_assert_equal(found, x[mask])


BAD_CALLS = {
    "a mask of bytes": lambda x, mask: x.masked_scatter_(mask.byte(), x + 1),
    "a mask of floats": lambda x, mask: x.masked_select(x),
    "a source of another dtype": lambda x, mask: x.masked_scatter_(mask, x.double()),
    "shapes that do not broadcast": lambda x, mask: x.masked_select(mask.t()),
    "a mask larger than the destination": lambda x, mask: x[0].masked_scatter_(mask, x + 1),
    "an expanded destination": lambda x, mask: x[0].expand(3, 4).masked_scatter_(mask, x + 1),
    "an out of another dtype": lambda x, mask: torch.masked_select(x, mask, out=x.long()),
    "an out that is the input": lambda x, mask: torch.masked_select(x, mask, out=x),
}


@pytest.mark.filterwarnings("ignore:An output with one or more elements")
@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_calls_raise_and_write_nothing(call):
    x, mask = data((3, 4)), mask_of(3, 4)
    before = x.clone()
    with flag_gems.use_gems(strict=True), pytest.raises(RuntimeError) as raised:
        call(x, mask)
    assert raised.type is RuntimeError
    gems_assert_equal(x, before)


@pytest.mark.parametrize("name", ["scatter_", "backward"])
def test_a_short_source_is_an_assert(name):
    if not ON_GPU:
        with flag_gems.use_gems(strict=True), pytest.raises(RuntimeError, match="fewer elements"):
            CALLS[name](data((9,)), mask_of(9, share=1), data((8,)))
        return
    script = f"""
        import torch, flag_gems
        from tests.ops.test_masked import CALLS
        x = torch.ones(9, device="cuda")
        with flag_gems.use_gems(strict=True):
            CALLS["{name}"](x.clone(), x > 0, x[1:]).cpu()
    """
    assert "fewer elements" in run_python(script=script, check=False).stderr


@pytest.mark.gpu
def test_masked_scatter_and_its_gradients_never_wait():
    x, source, mask = data((9,)).requires_grad_(), data((9,)).requires_grad_(), mask_of(9)
    with flag_gems.use_gems(strict=True) as gems:
        torch.cuda.set_sync_debug_mode("error")
        try:
            x.masked_scatter(mask, source).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert list(gems.report()) == ["masked_scatter", "masked_scatter_backward"]
