"""Graph attention in three walks: the forward by destination, and the backward by destination and then by source.

A unit is one head of one node. The forward keeps a running maximum and sum, as flash attention does, and saves only
those. Both backward walks compute each edge's weight again from them, so nothing is written for an edge.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime.device import hardware
from ...runtime.operand import Pointer
from ...runtime.plan import Int64
from ...runtime.sizes import ceil_pow2, maximum
from ..common.dtypes import from_bits
from ..common.pdl import follow_primary
from .blocks import Block, Split, load_block, store_block, sum_block
from .pieces import CHUNKS_A_MERGE, Segments, Walk, cut, find_piece, launch_walk, leave, merged, merging, owner_at
from .totals import finite_peak, joined, no_totals, reciprocal

MOST_LANES, MOST_PARTS = 1024, 8
MOST_COLUMNS = MOST_LANES * MOST_PARTS  # of a head, which a program holds whole
UNROLL = 4
ELEMENTS = 4  # of a head for each thread, unless a vector has more


class Inputs(NamedTuple):
    """All are contiguous. If IS_DOT, an edge's score is factor * query · (key + edge), and `edge` is added to the
    value too. Otherwise the score is att · leaky_relu(query + key + edge, factor).

    With `query_att`, it is a GAT's whole score: leaky_relu(query_att · query + att · key + edge, factor).
    """

    query: Pointer
    key: Pointer
    value: Pointer | None  # unless it is the key
    att: Pointer | None  # unless it is 1
    query_att: Pointer | None
    edge: Pointer | None
    keep: Pointer | None  # [edges, heads], by which dropout scales the weights
    factor: Int64
    loops: int | None  # this many nodes have one self-loop, in place of those among the edges
    IS_DOT: bool


class Shapes(NamedTuple):
    of_scalars: Block  # one for each head
    of_keys: Block  # and of queries and edge features
    of_values: Block

    @classmethod
    def of(cls, heads: int, keys: tuple[int, int], values: tuple[int, int]) -> "Shapes":
        """The keys and the values each have their columns and their vector."""
        sides = [(columns, int(ceil_pow2(columns)), vector) for columns, vector in (keys, values)]
        lanes = min(max(max(padded // max(vector, ELEMENTS), 1) for _, padded, vector in sides), MOST_LANES)
        blocks = [
            Block(heads * columns, columns, lanes, Split(vector, max(padded // (lanes * vector), 1)))
            for columns, padded, vector in sides
        ]
        scalars = Block(heads, 1, 1, Split(1, 1))
        return cls(scalars, scalars if keys[0] == 1 != values[0] else blocks[0], blocks[1])


class Softmax(NamedTuple):
    """Each is [destinations, heads]."""

    peaks: Pointer
    reciprocals: Pointer  # of the sums
    queries: Pointer | None  # query_att · query
    means: Pointer | None = None  # of the gradients to the weights, as the softmax weighs them


class Neighbours(NamedTuple):
    """For each place in the sorted edges."""

    via: Pointer  # the node at the other end, or -1
    order: Pointer  # the number of the edge


def plan_attention(
    job: str,
    results: Sequence[Pointer | None],
    given: tuple[Inputs, Shapes, Softmax],
    edges: tuple[Segments, Neighbours],
    grad: Pointer | None,
    rows: int,
) -> None:
    """The `results` of "forward" are (out,), of "by_dst" the gradients to the query and `query_att`, and of "by_src"
    those to the key, the value, `att` and the edge features. Each node has its own term of those to the `att`s.

    No matrix has more than `rows` rows.
    """
    (inputs, shapes, softmax), (segments, neighbours) = given, edges
    scalars, keys, values = shapes
    blocks = {
        "forward": (scalars, scalars, values),
        "by_dst": (scalars, keys, keys),
        "by_src": (keys, values, keys) if inputs.att and not inputs.query_att else (keys, values),
    }[job]
    lanes, warp = values.LANES, hardware(inputs.key.buffer.device).warp_size
    cuts = cut(segments, scalars.width * lanes)
    dtype: torch.dtype = softmax.peaks.dtype
    launch_walk(
        gems_graph_attention_kernel,
        cuts,
        Walk(scalars.width, blocks, max(warp // lanes, 1), lanes),
        merging(scalars.width, blocks, lanes),
        dtype,
        num_warps=max(lanes // warp, 1),
        max_offset=maximum(rows * maximum(keys.width, values.width), (segments.length + 2 * cuts.size) * scalars.width),
        results=tuple(results),
        inputs=inputs,
        shapes=shapes,
        softmax=softmax,
        neighbours=neighbours,
        grad=grad,
        JOB=job,
        RULES=("peak", "add", "add") if job == "forward" else ("add",) * len(blocks),
        UNROLL=UNROLL,
    )


@triton.jit
def gems_graph_attention_kernel(
    results: tl.tuple,
    inputs: tl.tuple,
    shapes: tl.tuple,
    softmax: tl.tuple,
    neighbours: tl.tuple,
    grad: tl.tensor,
    cuts: tl.tuple,
    walk: tl.tuple,
    partials: tl.tuple,
    JOB: tl.constexpr,
    RULES: tl.tuple,
    UNROLL: tl.constexpr,
    USE_PDL: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """One of the three walks, as `plan_attention` describes them. pieces.py describes the two launches."""
    DTYPE: tl.constexpr = partials[0].dtype.element_ty
    follow_primary(USE_PDL)
    if walk.MERGES:
        for turn in range(CHUNKS_A_MERGE):
            chunk, owner = owner_at(cuts, walk, turn)
            if owner >= 0:
                whole, node, _length = merged(cuts, walk, partials, chunk, owner, RULES)
                _finish(results, node, whole, inputs, shapes, softmax, JOB)
    else:
        at, span, _count, chunk, has_chunks = find_piece(cuts, walk, OPERATOR)
        totals, scale = no_totals(walk.UNITS * walk.LANES, walk.blocks, DTYPE, RULES), _scale(inputs, shapes, at, DTYPE)
        own = _end(inputs, shapes, softmax, grad, at, scale, JOB, JOB == "by_src")
        if JOB == "forward" and softmax.queries is not None:
            store_block(softmax.queries, at, shapes.of_scalars, own[0])
        has_loop = False
        if inputs.loops is not None:  # a node's first piece takes it, after its edges
            has_loop = at[2] & (at[0] < inputs.loops) & (span[0] == tl.load(cuts.segments.offsets + at[0]))
        for step in range(0, tl.max(span[1] - span[0] + has_loop), UNROLL):
            # All loads come first, and those of one kind together, so that they wait together.
            places = ()  # type: tl.tuple
            for ahead in tl.static_range(UNROLL):
                place = span[0] + step + ahead
                other = tl.load(neighbours.via + place, mask=place < span[1], other=-1).to(place.dtype)
                if inputs.loops is not None:
                    other = tl.where(has_loop & (place == span[1]), at[0], tl.where(other == at[0], -1, other))
                number = tl.load(neighbours.order + place, mask=place < span[1], other=0).to(place.dtype)
                places += (((other, at[1], other >= 0), (number, at[1], other >= 0)),)
            loaded = ()  # type: tl.tuple
            for ahead in tl.static_range(UNROLL):
                far = _end(inputs, shapes, softmax, grad, places[ahead][0], scale, JOB, JOB != "by_src")
                loaded += ((far, _edge(inputs, shapes, places[ahead][1], DTYPE)),)
            for ahead in tl.static_range(UNROLL):
                far, edge = loaded[ahead]
                ends = (own, far) if JOB == "by_src" else (far, own)
                terms = _terms(results, inputs, shapes, ends, edge, places[ahead][1], scale, JOB)
                totals = joined(totals, terms, RULES)
        if has_chunks:
            leave(partials, (chunk, at[1], at[2]), walk.blocks, totals)
        else:
            _finish(results, at, totals, inputs, shapes, softmax, JOB)


@triton.jit
def _scale(inputs: tl.tuple, shapes: tl.tuple, at: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    """What multiplies each column's term of a score, or with `query_att`, each column of a key."""
    if inputs.query_att is not None:
        scale = load_block(inputs.att, (0, at[1], at[2]), shapes.of_values, DTYPE)
    elif inputs.att is not None:
        scale = load_block(inputs.att, (0, at[1], at[2]), shapes.of_keys, DTYPE)
    else:
        scale = from_bits(inputs.factor, DTYPE) if inputs.IS_DOT else tl.full([], 1, DTYPE)
    return scale


@triton.jit
def _end(
    inputs: tl.tuple,
    shapes: tl.tuple,
    softmax: tl.tuple,
    grad: tl.tensor,
    at: tl.tuple,
    scale: tl.tensor,
    JOB: tl.constexpr,
    IS_SOURCE: tl.constexpr,
) -> tl.tuple:
    """A source's key and value, or as much as the job needs of a destination's query, gradient and `Softmax`."""
    DTYPE: tl.constexpr = softmax.peaks.dtype.element_ty
    if inputs.query_att is None:
        first = load_block(inputs.key if IS_SOURCE else inputs.query, at, shapes.of_keys, DTYPE)
        value = first
    elif IS_SOURCE:
        value = load_block(inputs.key, at, shapes.of_values, DTYPE)
        first = sum_block(value * scale, shapes.of_values)
    elif JOB == "forward":
        att = load_block(inputs.query_att, (0, at[1], at[2]), shapes.of_values, DTYPE)
        first = sum_block(load_block(inputs.query, at, shapes.of_values, DTYPE) * att, shapes.of_values)
    else:
        first = load_block(softmax.queries, at, shapes.of_scalars, DTYPE)
    found = (first,)  # type: tl.tuple
    if IS_SOURCE:
        found += (value if inputs.value is None else load_block(inputs.value, at, shapes.of_values, DTYPE),)
    elif JOB != "forward":
        found += (
            load_block(grad, at, shapes.of_values, DTYPE),
            load_block(softmax.peaks, at, shapes.of_scalars, DTYPE),
        )
        found += (load_block(softmax.reciprocals, at, shapes.of_scalars, DTYPE),)
        if JOB == "by_src":
            found += (load_block(softmax.means, at, shapes.of_scalars, DTYPE),)
    return found


@triton.jit
def _edge(inputs: tl.tuple, shapes: tl.tuple, at: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    """Its features, and its factor from dropout."""
    one = tl.full([], 1, DTYPE)
    features = one if inputs.edge is None else load_block(inputs.edge, at, shapes.of_keys, DTYPE)
    return features, one if inputs.keep is None else load_block(inputs.keep, at, shapes.of_scalars, DTYPE)


@triton.jit
def _terms(
    results: tl.tuple,
    inputs: tl.tuple,
    shapes: tl.tuple,
    ends: tl.tuple,
    edge: tl.tuple,
    at: tl.tuple,
    scale: tl.tensor,
    JOB: tl.constexpr,
) -> tl.tuple:
    """What one edge adds to each of the totals."""
    source, target = ends
    key, value, query, keep, live = source[0], source[1], target[0], edge[1], at[2][:, None]
    if inputs.query_att is not None:  # it has gone into the key
        scale = 1
    if inputs.edge is not None:
        key += edge[0]
        if inputs.IS_DOT:
            value += edge[0]
    # The score's derivatives, but for the scale.
    if inputs.IS_DOT:
        by_query, by_key, columns = key, query, query * key
        score = sum_block(columns, shapes.of_keys) * scale
    else:
        by_query = tl.where(query + key > 0, 1, from_bits(inputs.factor, key.dtype))
        by_key, columns = by_query, (query + key) * by_query
        score = sum_block(columns * scale, shapes.of_keys)
    # It also keeps the product apart from a subtraction. Fused, a large score would differ from its own maximum.
    score = tl.where(live, score, float("-inf"))
    if JOB == "forward":
        terms = score, live.to(score.dtype), value * keep
    else:
        weight = tl.where(live, tl.exp(tl.minimum(score - target[2], 0)) * target[3], 0)
        to_weight = tl.where(live, sum_block(target[1] * value, shapes.of_values) * keep, 0)
        if JOB == "by_dst":  # the mean is not known yet, so its share is summed apart
            by_query = tl.where(weight != 0, weight * by_query, 0)  # a score of -inf has infinite factors
            terms = weight * to_weight, by_query * to_weight, by_query
        else:
            to_score = weight * (to_weight - target[4])
            to_key, to_value = tl.where(weight != 0, to_score * by_key * scale, 0), weight * keep * target[1]
            if results[3] is not None:
                store_block(results[3], at, shapes.of_keys, to_key + to_value if inputs.IS_DOT else to_key)
            terms = to_key, to_value, tl.where(weight != 0, to_score * columns, 0)
    return terms


@triton.jit
def _finish(
    results: tl.tuple,
    at: tl.tuple,
    totals: tl.tuple,
    inputs: tl.tuple,
    shapes: tl.tuple,
    softmax: tl.tuple,
    JOB: tl.constexpr,
) -> None:
    if JOB == "forward":
        store_block(results[0], at, shapes.of_values, totals[2] * reciprocal(totals[1]))
        store_block(softmax.peaks, at, shapes.of_scalars, finite_peak(totals[0]))
        store_block(softmax.reciprocals, at, shapes.of_scalars, reciprocal(totals[1]))
    elif JOB == "by_dst":
        to_query = totals[1] - totals[0] * totals[2]
        store_block(softmax.means, at, shapes.of_scalars, totals[0])
        if inputs.query_att is None:
            store_block(results[0], at, shapes.of_keys, to_query * _scale(inputs, shapes, at, to_query.dtype))
        else:
            _unproject((results[0], results[1]), (inputs.query, inputs.query_att), at, shapes.of_values, to_query, 0)
    elif inputs.query_att is not None:
        _unproject((results[0], results[2]), (inputs.key, inputs.att), at, shapes.of_values, totals[0], totals[1])
    else:
        store_block(results[0], at, shapes.of_keys, totals[0] + totals[1] if inputs.value is None else totals[0])
        if inputs.value is not None:
            store_block(results[1], at, shapes.of_values, totals[1])
        if inputs.att is not None:
            store_block(results[2], at, shapes.of_keys, totals[2])


@triton.jit
def _unproject(
    results: tl.tuple, factors: tl.tuple, at: tl.tuple, block: tl.tuple, grad: tl.tensor, more: tl.tensor
) -> None:
    """The gradients of features · att to both factors. That to the features gains `more`."""
    store_block(results[0], at, block, grad * load_block(factors[1], (0, at[1], at[2]), block, grad.dtype) + more)
    store_block(results[1], at, block, grad * load_block(factors[0], at, block, grad.dtype))
