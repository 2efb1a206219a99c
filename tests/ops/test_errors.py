"""Bad input raises what native raises, and nothing is written."""

import re

import pytest
import torch

import flag_gems
from flag_gems.runtime.fallback import REJECTED

from ..accuracy_utils import DEVICE, aten, data, gems_assert_equal, indices, run_python

# Each takes a (4, 5) target, a (3, 5) index below 4, and a (3, 5) source.
BAD_CALLS = {
    "gather dim": (lambda x, i, s: x.gather(2, i), "Dimension out of range"),
    "gather index dtype": (lambda x, i, s: x.gather(0, i.short()), "int32/int64"),
    "gather rank": (lambda x, i, s: x.gather(0, i[0]), "same number of dimensions"),
    "gather size": (lambda x, i, s: x[:, :2].gather(0, i), "no larger than self"),
    "gather out dtype": (lambda x, i, s: torch.gather(x.double(), 0, i, out=s), "dtype"),
    "gather out is input": (lambda x, i, s: torch.gather(x, 0, i, out=x[:3]), "single memory location"),
    "gather out expanded": (lambda x, i, s: torch.gather(x, 0, i, out=s[:1].expand(3, 5)), "more than one element"),
    "gather_backward size": (lambda x, i, s: aten.gather_backward(s[:2], x, 0, i, False), "no larger than src"),
    "scatter dim": (lambda x, i, s: x.scatter_(-3, i, s), "Dimension out of range"),
    "scatter src dtype": (lambda x, i, s: x.scatter_(0, i, s.double()), "dtype"),
    "scatter src rank": (lambda x, i, s: x.scatter_(0, i, s[None]), "same number of dimensions"),
    "scatter src size": (lambda x, i, s: x.scatter_add_(0, i, s[:, :4]), "no larger than src"),
    "scatter reduce": (lambda x, i, s: x.scatter_(0, i, s, reduce="sum"), "add or multiply"),
    "scatter overflow": (lambda x, i, s: x.scatter_(0, i, 1e300), "overflow"),
    "scatter half overflow": (lambda x, i, s: x.half().scatter_(0, i, 1e5), "overflow"),
    "scatter expanded": (lambda x, i, s: x[:1].expand(4, 5).scatter_(0, i, s), "more than one element"),
    "scatter src is target": (lambda x, i, s: x.scatter_(0, i, x), "single memory location"),
    "scatter src in target": (lambda x, i, s: x.scatter_add_(0, i, x[1:]), "single memory location"),
    "scatter index is target": (lambda x, i, s: i.scatter_(1, i, 1), "single memory location"),
    "scatter out shapes": (lambda x, i, s: torch.scatter(x + 1, 0, i[0], s, out=x), "same number of dimensions"),
    "scatter out overflow": (lambda x, i, s: torch.scatter(x + 1, 0, i, 1e300, out=x), "overflow"),
    "scatter out is src": (lambda x, i, s: torch.scatter_add(x + 1, 0, i, x, out=x), "single memory location"),
    "index too many": (lambda x, i, s: aten.index(x, [i, i, i]), "too many indices"),
    "index dtype": (lambda x, i, s: x[s], "must be long, int, byte or bool"),
    "index broadcast": (lambda x, i, s: x[i, i[0, :2]], "could not be broadcast"),
    "index mask shape": (lambda x, i, s: x[s > 0], "shape of the mask"),
    "index empty dim": (lambda x, i, s: x[:0][i], "dimension 0 with size 0"),
    "index out is input": (lambda x, i, s: aten.index(x, [i[0, :4]], out=x), "single memory location"),
    "index_put dtype": (lambda x, i, s: x.index_put_((i[:, 0],), s.double()), "dtypes match"),
    "index_put shape": (lambda x, i, s: x.index_put_((i[0],), s), "cannot be broadcast"),
    "index_put mask shape": (lambda x, i, s: x.index_put_((s > 0,), torch.tensor(1.0)), "shape of the mask"),
    "index_put values in target": (lambda x, i, s: x.index_put_((i[:, 0],), x[1:], True), "single memory location"),
    "index_put index is target": (lambda x, i, s: i.index_put_((i[0],), i[0].clone()), "single memory location"),
    "index_select dim": (lambda x, i, s: x.index_select(2, i[0]), "Dimension out of range"),
    "index_select rank": (lambda x, i, s: x.index_select(0, i), "vector"),
    "index_select dtype": (lambda x, i, s: x.index_select(0, s[0]), "int32/int64"),
    "index_select scalar": (lambda x, i, s: x[0, 0].index_select(0, i[0]), "only 1 value"),
    "index_select out is input": (lambda x, i, s: torch.index_select(x, 0, i[0, :4], out=x), "single memory"),
    "index_select out expanded": (lambda x, i, s: torch.index_select(x, 0, i[0], out=s[0].expand(2, 5)), "more than"),
    "index_add rank": (lambda x, i, s: x.index_add_(0, i, s), "vector"),
    "index_add count": (lambda x, i, s: x.index_add_(0, i[0], s), "number of indices"),
    "index_add shape": (lambda x, i, s: x.index_add_(0, i[:, 0], s[:, :4]), "must match self tensor shape"),
    "index_add dtype": (lambda x, i, s: x.index_add_(0, i[:, 0], s.double()), "same dtype"),
    "index_add src in target": (lambda x, i, s: x.index_add_(0, i[:, 0], x[1:]), "single memory location"),
    "index_add index is target": (lambda x, i, s: i.index_add_(1, i[0], i.clone()), "single memory location"),
    "index_add expanded": (lambda x, i, s: x[:1].expand(4, 5).index_add_(0, i[:, 0], s), "more than one element"),
    "embedding rank": (lambda x, i, s: aten.embedding(x[0], i), "2-D"),
    "embedding dtype": (lambda x, i, s: aten.embedding(x, s), "int32/int64"),
    "embedding_backward shape": (lambda x, i, s: aten.embedding_dense_backward(s, i, 4, -1, False), "shape"),
    "embedding_backward size": (lambda x, i, s: aten.embedding_dense_backward(s, i[:, 0], -1, -1, False), "negative"),
    "scatter_reduce name": (lambda x, i, s: x.scatter_reduce_(0, i, s, "add"), "sum, mean, prod, amax, max, amin, min"),
    "scatter_reduce size": (lambda x, i, s: x.scatter_reduce_(0, i, s[:2], "amax", include_self=False), "no larger"),
    "index_reduce name": (lambda x, i, s: x.index_reduce_(0, i[:, 0], s, "sum"), "prod, mean, amax, amin"),
    "index_reduce count": (lambda x, i, s: x.index_reduce_(0, i[0], s, "mean", include_self=False), "number of"),
    "index_copy index dtype": (lambda x, i, s: x.index_copy_(0, i[:, 0].int(), s), "int64"),
    "index_copy count": (lambda x, i, s: x.index_copy_(0, i[0], s), "number of indices"),
    "index_copy rank": (lambda x, i, s: x.index_copy_(0, i[:, 0], s[:, 0]), "must match"),
    "index_copy shape": (lambda x, i, s: x.index_copy_(0, i[:, 0], s[:, :4]), "must match"),
    "index_copy src in target": (lambda x, i, s: x.index_copy_(0, i[:, 0], x[1:]), "single memory location"),
    "index_fill index dtype": (lambda x, i, s: x.index_fill_(0, i[0].int(), 1), "int64"),
    "index_fill index rank": (lambda x, i, s: x.index_fill_(0, i, 1), "vector or a scalar"),
    "index_fill value rank": (lambda x, i, s: x.index_fill_(0, i[0], s), "no dimensions"),
    "index_fill complex": (lambda x, i, s: x.index_fill_(0, i[0], 1j), "complex"),
    "index_fill overflow": (lambda x, i, s: x.index_fill_(0, i[0], 1e300), "overflow"),
    "index_fill index is target": (lambda x, i, s: i.index_fill_(1, i[0], 1), "single memory location"),
    "take index dtype": (lambda x, i, s: x.take(i.int()), "int64"),
    "take from nothing": (lambda x, i, s: x[:0].take(i), "empty tensor"),
    "take out is input": (lambda x, i, s: torch.take(s, i, out=s), "single memory location"),
    "put count": (lambda x, i, s: x.put_(i, s[0]), "5 elements"),
    "put dtype": (lambda x, i, s: x.put_(i, s.double()), "same dtype"),
    "put expanded": (lambda x, i, s: x[:1].expand(4, 5).put_(i, s), "more than one element"),
    "put src in target": (lambda x, i, s: x.put_(i, x[1:]), "single memory location"),
    "put index is target": (lambda x, i, s: i.put_(i, i.clone()), "single memory location"),
    "embedding_bag rank": (lambda x, i, s: aten._embedding_bag(x[0], i[0], i[0, :1] * 0), "a matrix and vectors"),
    "embedding_bag index dtype": (lambda x, i, s: aten._embedding_bag(x, s[0], i[0, :1] * 0), "int32/int64"),
    "embedding_bag integers": (lambda x, i, s: aten._embedding_bag(x.long(), i[0], i[0, :1] * 0), "floating-point"),
    "embedding_bag weights": (
        lambda x, i, s: aten._embedding_bag(x, i[0], i[0, :1] * 0, per_sample_weights=s[0].double()),
        "per_sample_weights need",
    ),
    "embedding_bag no offset": (
        lambda x, i, s: aten._embedding_bag(x, i[0], i[0, :0], include_last_offset=True),
        "at least one offset",
    ),
}
if DEVICE == "cpu":  # on a GPU, native stops at a device-side assert
    BAD_CALLS["index_fill empty dim"] = (lambda x, i, s: x[:0].index_fill_(0, i[0], 1), "size 0")


def operands():
    return data((4, 5)), indices(4, (3, 5)), data((3, 5))


@pytest.mark.parametrize("case", BAD_CALLS)
def test_raises_natives_exception_type_before_writing(case):
    call, message = BAD_CALLS[case]
    with pytest.raises((RuntimeError, IndexError)) as native:
        call(*operands())
    tensors = operands()
    before = [tensor.clone() for tensor in tensors]
    with flag_gems.use_gems(strict=True), pytest.raises(native.type, match=message) as ours:
        call(*tensors)
    assert ours.type is native.type
    assert any("flag_gems" in str(entry.path) for entry in ours.traceback), "PyTorch raised, not we"
    gems_assert_equal(torch.cat([t.flatten() for t in tensors]), torch.cat([t.flatten() for t in before]))


@pytest.mark.usefixtures("either_executor")
@pytest.mark.parametrize("case", BAD_CALLS)
def test_without_strict_it_raises_natives_exception_type_too(case):
    call, tensors = BAD_CALLS[case][0], operands()
    with pytest.raises((RuntimeError, IndexError)) as native:
        call(*operands())
    before = [tensor.clone() for tensor in tensors]
    with flag_gems.use_gems(), pytest.raises(native.type) as ours:
        call(*tensors)
    assert ours.type is native.type
    gems_assert_equal(torch.cat([t.flatten() for t in tensors]), torch.cat([t.flatten() for t in before]))


@pytest.mark.usefixtures("either_executor")
@pytest.mark.index_add
def test_a_call_that_we_reject_and_native_accepts_is_natives():
    x, index, _ = operands()
    name, arguments = {
        "cuda": ("index_select", (x, 0, x.new_empty(0))),
        "cpu": ("index_add", (x[:0, :0], 0, index[0], x.t()[:, :0])),
    }[DEVICE]
    with flag_gems.use_gems() as gems:
        found = [getattr(module, name)(*arguments) for module in (torch, flag_gems)]
    assert [result.shape for result in found] == [getattr(torch, name)(*arguments).shape] * 2
    assert gems.report() == {name: {"gems": 0, "native": 2, "reasons": {REJECTED: 2}}}


@pytest.mark.usefixtures("either_executor")
def test_a_rejection_does_not_reach_good_calls_or_later_messages():
    x, index, src = operands()
    with flag_gems.use_gems() as gems:
        for call in (lambda: x.scatter_(0, index, src[:2]), lambda: x.scatter_(0, index, 1e300)):
            with pytest.raises(RuntimeError):
                call()
        x.scatter_(0, index, src).scatter_(0, index, 2.5)
    assert gems.report()["scatter_"]["gems"] == 2
    for width in (2, 3):
        with flag_gems.use_gems(strict=True), pytest.raises(RuntimeError, match=rf"self \[4, {width}\]"):
            x[:, :width].gather(0, index)


@pytest.mark.gpu
def test_native_takes_a_gpu_index_for_cpu_data():
    x, index, src = operands()
    index = index[:1, 0]
    with flag_gems.use_gems():
        found = x.cpu().index_put_((index,), src[:1].cpu())
    gems_assert_equal(found, x.index_put((index,), src[:1]).cpu())


# Only direct calls of aten can go wrong in these ways. Each takes a (3, 5) gradient and three indices below 3.
MISMATCHED = {
    "mode must be": lambda g, i: aten._embedding_bag(g, i, i[:1] * 0, False, 3),
    "offset2bag needs": lambda g, i: aten._embedding_bag_dense_backward(g, i, i[:2], i, i, 4, False, 0, None),
    "maximum_indices must": lambda g, i: aten._embedding_bag_dense_backward(g, i, i, i, i[:, None], 4, False, 2, None),
    "must not be negative": lambda g, i: aten._embedding_bag_dense_backward(g, i, i, i, i, -1, False, 0, None),
    "as wide as": lambda g, i: aten._embedding_bag_per_sample_weights_backward(g[:, :2], g, i, i, i, 0),
}


@pytest.mark.parametrize("message", MISMATCHED)
def test_arguments_that_do_not_belong_together(message):
    with flag_gems.use_gems(strict=True), pytest.raises(RuntimeError, match=message):
        MISMATCHED[message](data((3, 5)), indices(3, (3,)))


def test_a_direct_call_refuses_a_reduce_that_is_no_string():
    x, index, src = operands()
    with pytest.raises(RuntimeError, match="add or multiply"):
        flag_gems.scatter_(x, 0, index, src, reduce=True)


def test_resizing_out_does_not_destroy_an_input():
    x, index, _ = operands()
    with flag_gems.use_gems(), pytest.raises(RuntimeError, match="single memory location"):
        torch.gather(x, 0, index, out=x)
    assert x.shape == (4, 5)


@pytest.mark.usefixtures("gpu_rules")
def test_nothing_can_index_an_empty_dimension():
    x, index, _ = operands()
    with flag_gems.use_gems(), pytest.raises(RuntimeError, match="every index is out of bounds"):
        x[:0].gather(0, index)
    # This is the CPU's exception. On a GPU, native stops at a device-side assert.
    with flag_gems.use_gems(strict=True), pytest.raises(IndexError, match=r"index_fill.*size 0"):
        x[:0].index_fill_(0, index[0], 1)


@pytest.mark.gpu
def test_mixed_devices():
    x, index, src = operands()
    for call in (
        lambda: x.gather(0, index.cpu()),
        lambda: x.cpu().gather(0, index),
        lambda: x.scatter_add_(0, index, src.cpu()),
        lambda: torch.gather(x, 0, index, out=src.cpu()),
        lambda: x.cpu()[index],
        lambda: x.index_put_((index[:, 0],), src.cpu()),
        lambda: x.index_add_(0, index[:, 0].cpu(), src),
    ):
        with flag_gems.use_gems(strict=True), pytest.raises(RuntimeError, match="device"):
            call()


# Each indexes `x`, which has 4 rows, with `i`. The value is what native raises on the CPU.
OUT_OF_RANGE = {
    "x.gather(0, i[:, None])": RuntimeError,
    "x.scatter_(0, i[:, None], 1.0)": RuntimeError,
    "x.scatter_add_(0, i[:, None], x[:2].clone())": RuntimeError,
    "x.scatter_(0, i[:, None], 2.0, reduce='multiply')": RuntimeError,
    "torch.ops.aten.gather_backward(x[:2], x, 0, i[:, None], False)": RuntimeError,
    "x[i]": IndexError,
    "x.index_select(0, i)": IndexError,
    "x.index_add_(0, i, x[:2].clone())": IndexError,
    "x.index_put_((i,), x[:2].clone(), True)": IndexError,
    "torch.ops.aten.embedding_dense_backward(x[:2], i, 4, -1, False)": IndexError,
    "x.scatter_reduce_(0, i[:, None], x[:2].clone(), 'amax')": RuntimeError,
    "x.index_fill_(0, i, 1.0)": IndexError,
    "x[:, 0].put_(i, x[:2, 1].clone())": IndexError,
    "torch.nn.functional.embedding_bag(i[None], x)": RuntimeError,
}


def assert_message(call):
    name = re.search(r"(\w+?)_?\(", call)
    return f"{name[1].replace('_dense', '') if name else 'index'}: index out of bounds"


@pytest.mark.skipif(DEVICE != "cpu", reason="a device-side assert ends the process")
@pytest.mark.parametrize("call", OUT_OF_RANGE)
@pytest.mark.parametrize("bad", [4, -5, 2**32])
@pytest.mark.usefixtures("in_python")
def test_index_out_of_range_raises_in_the_interpreter(call, bad):
    memory = torch.full((12, 2), 7.0)
    with flag_gems.use_gems(strict=True), pytest.raises(OUT_OF_RANGE[call], match=assert_message(call)):
        eval(call, {"torch": torch, "x": memory[6:10], "i": torch.tensor([0, bad])})
    assert (memory[:6] == 7).all()
    assert (memory[10:] == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("call", OUT_OF_RANGE)
def test_index_out_of_range_is_a_device_side_assert(call):
    # So far out of range that touching it would be an illegal access instead.
    script = f"""
        import torch, flag_gems
        x, i = torch.ones(4, 2, device="cuda"), torch.tensor([0, 2**32 + 2**28], device="cuda")
        with flag_gems.use_gems(strict=True):
            {call}
        torch.cuda.synchronize()
    """
    done = run_python(script=script, check=False)
    assert "device-side assert" in done.stderr
    assert "flag_gems" in done.stderr
    assert assert_message(call) in done.stderr
