"""Every differentiable thing that we offer, each with its formula in dense tensors. A new one is a line of SUBJECTS."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional

import flag_gems
from flag_gems.fused import (
    combine_tokens,
    dispatch_tokens,
    expert_linear,
    gather_dot,
    gather_reduce,
    graph_attention,
    segment_softmax,
)
from flag_gems.modules import BlockSparseLinear, EmbeddingBagCollection

from ..accuracy_utils import DEVICE
from ..fused import attention, experts

N = 4
LAYOUTS = {"csr": torch.sparse_csr, "csc": torch.sparse_csc, "bsr": torch.sparse_bsr, "bsc": torch.sparse_bsc}
# Each is (offsets, indices). The indices are unsorted, and one is repeated.
ELEMENTS, BLOCKS = ([0, 2, 2, 5, 6], [3, 0, 2, 1, 2, 0]), ([0, 3, 4], [1, 0, 1, 1])
SRC, DST = torch.tensor([[3, 0, 2, 1, 1, 0], [0, 0, 2, 3, 2, 1]], device=DEVICE)


class Subject(NamedTuple):
    """A function of tensors of these shapes. `dense` is the same in PyTorch's dense operators, if it differs."""

    function: Callable
    shapes: tuple
    dense: Callable | None = None
    is_sparse: bool = False
    needs_context: bool = False  # for its forward, or else PyTorch raises or is wrong
    is_twice_differentiable: bool = True
    has_sparse_gradients: bool = False
    keeps_inputs: bool = False  # where the dense formula keeps copies


def sparse_of(layout, values):
    """Batches share their indices."""
    batch = values.shape[: -3 if layout.startswith("b") else -1]
    parts = [torch.tensor(part, device=DEVICE) for part in (BLOCKS if layout.startswith("b") else ELEMENTS)]
    parts = [part.repeat(*batch, 1) for part in parts]
    return torch.sparse_compressed_tensor(
        *parts, values, (*batch, N, N), layout=LAYOUTS[layout], check_invariants=False
    )


def places(layout):
    """[values, N * N], with a 1 where each value lies."""
    side, (offsets, indices) = (2, BLOCKS) if layout.startswith("b") else (1, ELEMENTS)
    grid = torch.arange(N * N).view(N // side, side, N // side, side).transpose(1, 2)
    lines = torch.repeat_interleave(torch.tensor(offsets).diff())
    found = grid[lines, indices] if layout.endswith("r") else grid[indices, lines]
    return functional.one_hot(found.flatten(), N * N).to(DEVICE, torch.float64)


def dense_of(layout, values):
    flat = values.flatten(-3) if layout.startswith("b") else values
    return (flat @ places(layout)).unflatten(-1, (N, N))


def sparse_subjects(name, function, *shapes, dense=None, batch=(), layouts=LAYOUTS):
    """`function` takes a sparse tensor and dense ones of `shapes`. `dense` takes the layout and the values instead."""

    def subject(layout):
        def ours(values, *rest):
            return function(sparse_of(layout, values), *rest)

        def reference(values, *rest):
            return dense(layout, values, *rest) if dense else function(dense_of(layout, values), *rest)

        return Subject(
            ours, ((*batch, 4, 2, 2) if layout.startswith("b") else (*batch, 6), *shapes), reference, True, True
        )

    return {f"{name} of {layout}": subject(layout) for layout in layouts}


def sampled(layout, values, left, right):
    at_pattern = (left @ right).flatten(-2) @ places(layout).t()
    return 2 * values - at_pattern.view(*left.shape[:-2], *values.shape[-3 if layout.startswith("b") else -1 :])


def sampled_addmm(sparse, left, right):
    return torch.sparse.sampled_addmm(sparse, left, right, beta=2, alpha=-1).values()


def written_out(x, weight, reduce, src=SRC, dst=DST):
    terms = x[src] if weight is None else x[src] * weight[:, None]
    return torch.zeros_like(x).scatter_reduce(0, dst[:, None].expand_as(terms), terms, reduce, include_self=False)


def reduced_rows(reduce):
    rows, columns = torch.repeat_interleave(torch.tensor(ELEMENTS[0]).diff()).to(DEVICE), list(ELEMENTS[1])
    return sparse_subjects(
        f"sparse.mm {reduce}",
        lambda a, x: torch.sparse.mm(a, x, reduce),
        (N, 3),
        dense=lambda _, values, x: written_out(x, values, reduce, columns, rows),
        layouts=["csr"],
    )


def edges(reduce):
    ours, dense = functools.partial(gather_reduce, reduce=reduce), functools.partial(written_out, reduce=reduce)
    return {f"gather_reduce {reduce}": Subject(lambda x, w: ours(x, SRC, DST, N, w), ((N, 3), (6,)), dense)}


def pruned_layer(x, values, bias, is_dense=False):
    layer = BlockSparseLinear(N, N, 2, device=DEVICE)
    if is_dense:
        return functional.linear(x, values.view(2, 2, 2, 2).transpose(1, 2).reshape(N, N), bias)
    return torch.func.functional_call(layer, {"values": values, "bias": bias}, (x,))


def pooled_tables(first, second, weights, is_dense=False):
    layer = EmbeddingBagCollection([first.shape, second.shape], ["sum", "mean"], [None, 0], device=DEVICE)
    if is_dense:
        summed = functional.embedding_bag(SRC, first, BAGS, mode="sum", per_sample_weights=weights)
        return torch.cat([summed, functional.embedding_bag(DST, second, BAGS, padding_idx=0)], 1)
    arguments = [SRC, DST], [BAGS, BAGS], [weights, None]
    return torch.func.functional_call(layer, {"0.weight": first, "1.weight": second}, arguments)


def graph_layer(name, *arguments, **options):
    def function(x, weight):
        layer = getattr(pytest.importorskip("torch_geometric.nn"), name)(*arguments, **options)
        return layer(x, torch.stack([SRC, DST]), weight)

    return Subject(function, ((N, 3), (6,)))


def attending(score, *shapes):
    """Of the query, the key, the value, and the edge features or `att`."""

    def call(function, query, key, value, last):
        return function(query, key, value, SRC, DST, score, **{"att" if score == "gatv2" else "edge": last})

    ours, dense = (functools.partial(call, function) for function in (graph_attention, attention.written_out))
    return {f"graph_attention {score}": Subject(ours, shapes, dense, keeps_inputs=True)}


def layer_with_weights(name, parameter, shape, *rest, **options):
    """Its other parameters are the same on every call."""

    def function(x, weight):
        layer = getattr(pytest.importorskip("torch_geometric.nn"), name)(3, 2, **options).to(x)
        given = {
            key: torch.arange(own.numel()).to(x).view_as(own) % 5 / 8 - 3 / 16 for key, own in layer.named_parameters()
        }
        return torch.func.functional_call(layer, given | {parameter: weight}, (x, torch.stack([SRC, DST]), *rest))

    return {f"PyG {name}": Subject(function, ((N, 3), shape))}


def there_and_back(x, weights):
    rows, routing = dispatch_tokens(x, CHOSEN, 3)
    return combine_tokens(rows * (1 + routing.experts[:, None]), weights, routing)


def mixture(implementation):
    def function(implementation, x, weights, down):
        module = experts.module_of(implementation, 3, 4, 4).to(x)
        up = torch.arange(96).to(x).view(3, 8, 4) % 5 / 8 - 3 / 16
        return torch.func.functional_call(module, {"gate_up_proj": up, "down_proj": down}, (x, CHOSEN % 3, weights))

    ours, dense = (functools.partial(function, name) for name in (implementation, "eager"))
    subject = Subject(ours, ((3, 4), (3, 2), (3, 4, 4)), dense, keeps_inputs=True)
    return {f"transformers {implementation}": subject}


def segments(reduce):
    function = functools.partial(torch.segment_reduce, reduce=reduce, lengths=SRC[:N], initial=-2)
    return Subject(function, ((6, 3),), is_twice_differentiable=False)


def zeros(x):
    return x.new_zeros(N, 3)


WIDE, BAGS, MASK = DST[:, None].expand(-1, 3), SRC.new_tensor([0, 2, 2]), SRC > 0
CHOSEN = DST.view(3, 2)  # of three experts, and another rank's
MATRIX, TABLE, ROWS = (N, N), (N, 3), (6, 3)

SUBJECTS = {
    **sparse_subjects("a @ x", torch.matmul, MATRIX),
    **sparse_subjects("x @ a.t()", lambda a, x: x @ a.t(), MATRIX),
    **sparse_subjects("a @ batch", torch.matmul, (2, N, 3)),
    **sparse_subjects("a @ vector", torch.matmul, (N,)),
    **sparse_subjects("batches @ x", torch.matmul, (2, 1, N, 3), batch=(2,)),
    **sparse_subjects("a used twice", lambda a, x: a @ x + x @ a.mT + torch.mm(a, x), MATRIX),
    **sparse_subjects("a scaled", lambda a, x: (a * 2) @ x, MATRIX),
    **sparse_subjects("linear", lambda a, x, b: functional.linear(x, a, b), MATRIX, (N,)),
    **sparse_subjects("permuted linear", lambda a, x: functional.linear(x.transpose(0, 1), a), (3, 2, N)),
    **sparse_subjects("linear of a sparse input", functional.linear, (3, N), (3,)),
    **sparse_subjects("mm", torch.mm, MATRIX),
    **sparse_subjects("addmm", lambda a, x, b: torch.addmm(b, x, a, beta=2, alpha=-1), MATRIX, (N,)),
    **sparse_subjects("addmm_", lambda a, x: (x * 2).addmm_(a, x, beta=2, alpha=-1), MATRIX),
    **sparse_subjects("mv", torch.mv, (N,)),
    **sparse_subjects("addmv", lambda a, x, b: torch.addmv(b, a, x, beta=2, alpha=-1), (N,), (N,)),
    **sparse_subjects("bmm", lambda a, x: torch.bmm(x, a), (2, 3, N), batch=(2,)),
    **sparse_subjects("baddbmm", lambda a, x, b: torch.baddbmm(b, a, x, beta=2), (2, N, 3), (3,), batch=(2,)),
    **sparse_subjects("sparse.mm", torch.sparse.mm, MATRIX),
    **sparse_subjects(
        "sparse.addmm",
        lambda a, x: torch.sparse.addmm(x, a, x, alpha=2),
        MATRIX,
        dense=lambda layout, v, x: x + 2 * dense_of(layout, v) @ x,
    ),
    **sparse_subjects("sampled_addmm", sampled_addmm, (N, 3), (3, N), dense=sampled),
    **sparse_subjects("batched sampled_addmm", sampled_addmm, (2, N, 3), (2, 3, N), dense=sampled, batch=(2,)),
    **sparse_subjects("shared sampled_addmm", sampled_addmm, (2, N, 3), (2, 3, N), dense=sampled),
    **sparse_subjects(
        "attention",
        lambda a, x: torch.sparse.sampled_addmm(a, x, x.t(), beta=2, alpha=-1) @ x,
        TABLE,
        dense=lambda layout, v, x: dense_of(layout, sampled(layout, v, x, x.t())) @ x,
    ),
    **sparse_subjects("to_dense", torch.Tensor.to_dense),
    **sparse_subjects("values", torch.Tensor.values, dense=lambda _, values: values),
    **{
        name: subject
        for reduce in ("sum", "mean", "amax", "amin")
        for name, subject in (reduced_rows(reduce) | edges(reduce)).items()
    },
    "bsr_dense_mm": Subject(
        lambda v, x: flag_gems.bsr_dense_mm(sparse_of("bsr", v), x),
        ((4, 2, 2), MATRIX),
        lambda v, x: dense_of("bsr", v) @ x,
        True,
    ),
    "BlockSparseLinear": Subject(
        pruned_layer, (MATRIX, (4, 2, 2), (N,)), functools.partial(pruned_layer, is_dense=True)
    ),
    "EmbeddingBagCollection": Subject(
        pooled_tables,
        (TABLE, (N, 2), (6,)),
        functools.partial(pooled_tables, is_dense=True),
        is_twice_differentiable=False,
        has_sparse_gradients=True,
    ),
    "PyG sum": graph_layer("APPNP", 2, 0.5, normalize=False),
    "PyG mean": graph_layer("SimpleConv", "mean"),
    "PyG max": graph_layer("SimpleConv", "max"),
    **attending("dot", (N, 2, 2), (N, 2, 2), (N, 2, 2), (6, 2, 2)),
    **attending("gat", (N, 2), (N, 2), (N, 2, 2), (6, 2)),
    **attending("gatv2", (N, 2, 2), (N, 2, 2), (N, 2, 2), (2, 2)),
    "segment_softmax": Subject(
        lambda x: segment_softmax(x, DST, N), (ROWS,), lambda x: attention.softmax_by_index(x, DST, N)
    ),
    "gather_dot": Subject(
        lambda a, b: gather_dot(a, b, SRC, DST),
        (TABLE, TABLE),
        lambda a, b: (a[SRC] * b[DST]).sum(-1),
        keeps_inputs=True,
    ),
    **layer_with_weights("GATConv", "att_src", (1, 2, 2), heads=2),
    **layer_with_weights("GATv2Conv", "att", (1, 2, 2), heads=2),
    **layer_with_weights("TransformerConv", "lin_key.weight", (4, 3), heads=2),
    **layer_with_weights("RGCNConv", "weight", (2, 3, 2), SRC % 2, num_relations=2),
    "dispatch_tokens and combine_tokens": Subject(
        there_and_back,
        ((3, 4), (3, 2)),
        lambda x, w: x * (w * (1 + CHOSEN) * (CHOSEN < 3)).sum(1, keepdim=True),
        keeps_inputs=True,
    ),
    "expert_linear": Subject(
        lambda x, b, w: expert_linear(x, w, CHOSEN, b),
        ((3, 4), (3, 2), (3, 2, 4)),
        lambda x, b, w: experts.copied_product(x, w, CHOSEN, b),
        keeps_inputs=True,
    ),
    **mixture("grouped_mm"),
    **mixture("batched_mm"),
    **mixture("flag_gems"),
    "segment_reduce sum": segments("sum"),
    "segment_reduce max": segments("max"),
    "scatter_reduce_ amax": Subject(lambda x, y: (x * 2).scatter_reduce_(0, WIDE, y, "amax"), (TABLE, ROWS)),
    "index_reduce amin": Subject(lambda x, y: x.index_reduce(0, DST, y, "amin", include_self=False), (TABLE, ROWS)),
    "gather": Subject(lambda x: x.gather(0, WIDE), (TABLE,)),
    "index": Subject(lambda x: x[SRC], (TABLE,)),
    "index_select": Subject(lambda x: x.index_select(0, SRC), (TABLE,)),
    "take": Subject(lambda x: x.take(SRC), (TABLE,)),
    "masked_select": Subject(lambda x: x.masked_select(MASK[:, None]), (ROWS,)),
    "embedding": Subject(lambda x: functional.embedding(SRC, x), (TABLE,)),
    "embedding_bag": Subject(
        lambda x, w: functional.embedding_bag(SRC, x, BAGS, mode="sum", per_sample_weights=w),
        (TABLE, (6,)),
        is_twice_differentiable=False,
    ),
    "scatter": Subject(lambda x, y: x.scatter(0, WIDE[1:4], y), (TABLE, (3, 3))),
    "scatter_add": Subject(lambda x, y: x.scatter_add(0, WIDE, y), (TABLE, ROWS)),
    "scatter_reduce": Subject(lambda y: zeros(y).scatter_reduce(0, WIDE, y, "mean"), (ROWS,)),
    "index_put": Subject(lambda x, y: x.index_put((DST,), y, True), (TABLE, ROWS)),
    "index_add": Subject(lambda x, y: x.index_add(0, DST, y), (TABLE, ROWS)),
    "index_reduce": Subject(lambda y: zeros(y).index_reduce(0, DST, y, "mean"), (ROWS,)),
    "index_copy": Subject(lambda x, y: x.index_copy(0, DST[1:4], y), (TABLE, (3, 3))),
    "index_fill": Subject(lambda x, y: x.index_fill(0, DST[:3], y), (TABLE, ())),
    "put": Subject(lambda x, y: x.put(DST, y, True), (TABLE, (6,))),
    "masked_scatter": Subject(lambda x, y: x.masked_scatter(MASK[:, None], y), (ROWS, ROWS)),
}
