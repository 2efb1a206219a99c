"""`gather_reduce` under PyTorch's tracers and transforms."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import flag_gems
from flag_gems.fused import gather_reduce
from flag_gems.kernels.sort import choice

from ..accuracy_utils import DEVICE, data
from .graphs import REDUCTIONS, assert_as_written_out, graph, reference, with_gradients

pytestmark = pytest.mark.usefixtures("unmeasured")


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


@pytest.mark.parametrize("reduce", REDUCTIONS[:3])
def test_opcheck(reduce):
    x, src, dst, size, weight = graph((2, 3), (2,))
    arguments = x.requires_grad_(), src, dst, size, weight.requires_grad_(), reduce
    assert set(torch.library.opcheck(torch.ops.flag_gems.gather_reduce.default, arguments).values()) == {"SUCCESS"}


def test_opcheck_of_its_parts():
    x, src, dst, size, weight = graph((2, 3), (2,))
    parts, no_ties = torch.ops.flag_gems, [None] * 4
    x, weight, by_dst = x.requires_grad_(), weight.requires_grad_(), parts._sorted_edges(dst, size)
    for operator, *arguments in [
        (parts._sorted_edges, dst, size),
        (parts._reduced_edges, x, weight, src, dst, by_dst, size, "sum", *no_ties),
        (
            parts._dotted_edges,
            x,
            data((size, 2, 3)).requires_grad_(),
            src,
            dst,
            parts._sorted_edges(src, len(x)),
            *no_ties,
        ),
    ]:
        assert set(torch.library.opcheck(operator.default, tuple(arguments)).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("backend", "reduce"), [("aot_eager", "mean"), ("inductor", "amax")])
def test_one_graph_serves_every_size(backend, reduce):
    compiled = torch.compile(gather_reduce, backend=backend, fullgraph=True, dynamic=True)
    for more in (0, 5):
        arguments = graph((2, 3), (2,), nodes=7 + more, edges=40 + more, size=9 + more)
        with torch.compiler.set_stance("fail_on_recompile" if more else "default"), flag_gems.use_gems() as gems:
            assert_as_written_out(compiled, *arguments, reduce)
        assert gems.report()["gather_reduce"]["gems"] == 3 + (
            reduce == "amax"
        )  # the result, two gradients, and the ties


def test_edges_whose_number_depends_on_data():
    def without_loops(function):
        return lambda x, src, dst, size, w, _: function(x, src[keep := src != dst], dst[keep], size, w[keep])

    compiled, arguments = torch.compile(without_loops(gather_reduce), backend="aot_eager", fullgraph=True), graph()
    found = with_gradients(compiled, *arguments)
    torch.testing.assert_close(found, with_gradients(without_loops(reference), *arguments))


@pytest.mark.parametrize("are_views", [False, True])
def test_compiled_layers_share_their_sorts(are_views, launches):
    def layers(x, src, dst, size, weight, _):
        edges = torch.stack([src, dst]) if are_views else (src, dst)
        for _ in range(2):
            x = gather_reduce(x, edges[0], edges[1], size, weight)
        return x

    with_gradients(torch.compile(layers, backend="aot_eager", fullgraph=True), *graph(nodes=9))
    assert launches.kernels.count("gems_rank_sort_kernel") == 2


def test_a_compiled_index_that_is_rewritten_is_sorted_again():
    def twice(function):
        def layers(x, src, dst, size, weight, _):
            edges = torch.stack([src, dst])
            first = function(x.detach(), src, edges[1], size)
            edges[1] = src
            return first + function(x, src, edges[1], size, weight)

        return layers

    compiled, arguments = torch.compile(twice(gather_reduce), backend="aot_eager", fullgraph=True), graph(nodes=9)
    torch.testing.assert_close(with_gradients(compiled, *arguments), with_gradients(twice(reference), *arguments))


@pytest.mark.usefixtures("with_smem")
def test_a_trace_after_warm_calls_holds_no_sort(replan):
    replan.setattr(choice, "most_rows_by_rank", lambda _: 0)
    arguments = graph()
    with_gradients(gather_reduce, *arguments)
    traced = make_fx(lambda x, src, dst, weight: gather_reduce(x, src, dst, 9, weight))(*arguments[:3], arguments[4])
    assert_as_written_out(lambda x, src, dst, _, weight, __: traced(x, src, dst, weight), *graph())


def forward_mode(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def checkpointed(function, x):
    return torch.autograd.grad(checkpoint(function, x.requires_grad_(), use_reentrant=False).square().sum(), x)


def under_autocast(function, x):
    with torch.autocast(DEVICE, torch.bfloat16):
        return function(x)


TRANSFORMS = {
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).square().sum())(x),
    "vmap": lambda function, x: torch.vmap(function)(torch.stack([x, -x])),
    "hessian": lambda function, x: torch.func.hessian(lambda x: function(x).square().sum())(x),
    "batched gradients": lambda function, x: torch.autograd.functional.jacobian(function, x, vectorize=True),
    "forward mode": forward_mode,
    "checkpoint": checkpointed,
    "autocast": under_autocast,
    "negative view": lambda function, x: function(torch.complex(x, x).conj().imag),
}


@pytest.mark.parametrize("reduce", ["sum", "amin"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name, reduce):
    x, *rest = graph((2,), nodes=3, edges=9, size=4)
    found, expected = (TRANSFORMS[name](lambda x, f=f: f(x, *rest, reduce), x) for f in (gather_reduce, reference))
    torch.testing.assert_close(found, expected)


def test_meta_tensors():
    arguments = [item.to("meta") if torch.is_tensor(item) else item for item in graph((2, 3), (2,))]
    assert [tensor.shape for tensor in with_gradients(gather_reduce, *arguments)] == [(9, 2, 3), (7, 2, 3), (40, 2)]
