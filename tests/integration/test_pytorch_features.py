"""Every operator under the rest of PyTorch: graphs, streams, autocast, checkpointing, fake tensors and compile."""

import contextlib
import functools

import pytest
import torch
from torch._subclasses import DynamicOutputShapeException, FakeTensorMode
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import flag_gems
from flag_gems.registry import NAMES
from flag_gems.sample_calls import agrees, calls_of

from ..accuracy_utils import DEVICE, data, gems_assert_equal, indices
from ..blocks import blocks

SHAPE = (16, 8) if DEVICE == "cpu" else (128, 64)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast(DEVICE, torch.bfloat16)], ids=["inference", "autocast"]
)
def test_every_operator_in_a_mode(name, mode):
    call = next(calls_of(name, SHAPE))
    with mode():
        expected = call.for_native().run()
        with flag_gems.use_gems(strict=True) as gems:
            found = call.run()
    assert name in gems.report()
    assert agrees(name, found, expected)


def needs_its_data_for_a_shape(call):
    try:
        with FakeTensorMode() as mode:
            call.map(mode.from_tensor).run()
    except DynamicOutputShapeException:
        return True
    return False


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_every_operator_on_a_side_stream_and_in_a_graph(name):
    call, stream, graph = next(calls_of(name, SHAPE)), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    expected, can_capture = call.for_native().run(), not needs_its_data_for_a_shape(call.for_native())
    blank = call.map(lambda tensor: torch.zeros_like(tensor) if tensor.layout == torch.strided else tensor)
    stream.wait_stream(torch.cuda.current_stream())
    with flag_gems.use_gems(strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000)
            beside = call.map(torch.clone).run()
        torch.cuda.synchronize()
        assert agrees(name, beside, expected)
        if not can_capture:
            return
        with torch.cuda.graph(graph):
            replayed = blank.run()
    for captured, later in zip(blank.tensors, call.tensors, strict=True):
        if captured is not later:
            captured.copy_(later)
    graph.replay()
    assert agrees(name, replayed, expected)


def network(table, index):
    rows = functional.embedding(index, table) @ table.t()
    pooled = functional.embedding_bag(index.view(2, -1), table, mode="max")
    spread = torch.zeros_like(rows).index_add(0, index % len(rows), rows)
    largest = spread.scatter_reduce(0, (index % len(rows))[:, None].expand_as(rows), rows, "amax")
    return largest[:, index].gather(1, (index % len(index))[None]).sum() + pooled.sum()


def value_and_gradient(function, table, index):
    value = function(table := table.detach().requires_grad_(), index)
    value.backward()
    return value.detach(), table.grad


WRAPPERS = {
    "checkpoint": lambda function: functools.partial(checkpoint, function, use_reentrant=False),
    "reentrant checkpoint": lambda function: functools.partial(checkpoint, function, use_reentrant=True),
    "compile": lambda function: torch.compile(function, backend="aot_eager", fullgraph=True),
    "inductor": lambda function: torch.compile(function, fullgraph=True),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_network(wrapper):
    table, index = data((9, 4)), indices(9, (6,))
    expected = value_and_gradient(network, table, index)
    torch._dynamo.reset()
    with flag_gems.use_gems(strict=True) as gems:
        found = value_and_gradient(WRAPPERS[wrapper](network), table, index)
    torch.testing.assert_close(found, expected)
    assert "_embedding_bag" in gems.report()
    assert ("gather" in gems.report()) == (wrapper != "inductor")  # it compiles most reads and writes itself


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_a_pruned_layer(reentrant):
    weight, x = blocks((32, 32), (16, 16)), data((3, 32)).requires_grad_()
    with flag_gems.use_gems(strict=True):
        checkpoint(lambda x: functional.linear(x, weight).square(), x, use_reentrant=reentrant).sum().backward()
    gems_assert_equal(x.grad, 2 * x.detach() @ weight.to_dense().t() @ weight.to_dense())


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_data_launch_nothing(kind, launches):
    where = "meta" if kind == "meta" else DEVICE
    with flag_gems.use_gems(strict=True) as gems, FakeTensorMode() if kind == "fake" else contextlib.nullcontext():
        table, index = torch.empty(9, 4, device=where), torch.empty(6, dtype=torch.int64, device=where)
        value, gradient = value_and_gradient(network, table, index)
    assert (value.shape, gradient.shape) == ((), (9, 4))
    assert not launches
    assert not gems.report()


def test_a_backward_after_the_context_is_native(launches):
    table, index = data((9, 4)).requires_grad_(), indices(9, (6,))
    with flag_gems.use_gems(strict=True):
        value = network(table, index)
    launches.clear()
    value.backward()
    assert not launches
    torch.testing.assert_close(table.grad, value_and_gradient(network, table, index)[1])
