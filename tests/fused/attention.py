"""Graph attention as one would write it without us, node by node."""

import torch
from torch.nn import functional

from ..accuracy_utils import DEVICE, indices

SCORES = "dot", "gat", "gatv2"


def softmax_by_index(x, index, size):
    """A row of only -inf gets zeros."""
    out = x.clone()
    for node in range(size):
        own = (index == node).nonzero()[:, 0]
        is_empty = (x[own] == -torch.inf).all(0)
        out = out.index_put((own,), x[own].masked_fill(is_empty, 0).softmax(0).masked_fill(is_empty, 0))
    return out


def written_out(query, key, value, src, dst, score="dot", *, att=None, edge=None, negative_slope=0.2, dropout=0.0):
    queries, keys, values = query[dst], key[src], value[src]
    if edge is not None:
        keys, values = keys + edge, values + edge if score == "dot" else values
    if score == "dot":
        scores = (queries * keys).sum(-1) / key.shape[-1] ** 0.5
    else:
        scores = functional.leaky_relu(queries + keys, negative_slope)
        scores = scores if att is None else (scores * att).sum(-1)
    weights = functional.dropout(softmax_by_index(scores, dst, len(query)), dropout)
    return values.new_zeros(len(query), *value.shape[1:]).index_add(0, dst, weights[..., None] * values)


def arguments(score, heads=2, channels=3, width=None, has_edge=False, edges=30, nodes=(6, 8), dtype=torch.float64):
    """The last two destinations have no edge."""

    def drawn(*shape):
        return torch.randn(shape, device=DEVICE).to(dtype)

    row, (sources, targets) = (heads,) if score == "gat" else (heads, channels), nodes
    found = {"query": drawn(targets, *row), "key": drawn(sources, *row), "score": score}
    found |= {"value": drawn(sources, heads, channels if width is None else width)}
    found |= {"src": indices(max(sources, 1), (edges,)), "dst": indices(max(targets - 2, 1), (edges,))}
    return (
        found | ({"att": drawn(*row)} if score == "gatv2" else {}) | ({"edge": drawn(edges, *row)} if has_edge else {})
    )


def with_gradients(function, given, dtype=None):
    """Equal tensors stay one tensor."""
    floats = {id(item): item for item in given.values() if torch.is_tensor(item) and item.is_floating_point()}
    leaves = {number: item.detach().to(dtype or item.dtype).requires_grad_() for number, item in floats.items()}
    torch.manual_seed(1)
    out = function(**{name: leaves.get(id(item), item) for name, item in given.items()})
    grad = (torch.arange(out.numel(), device=out.device) % 5 - 2).view(out.shape).to(out.dtype)
    return out, *torch.autograd.grad(out, list(leaves.values()), grad)


def assert_as_in_float64(function, reference, given):
    found = with_gradients(function, given)
    for ours, expected in zip(found, with_gradients(reference, given, torch.float64), strict=True):
        roundings = 2 if ours.dtype.itemsize == 2 else 200
        largest = max(1, expected.abs().max().item()) if expected.numel() else 1
        torch.testing.assert_close(
            ours.double(), expected, rtol=0, atol=roundings * torch.finfo(ours.dtype).eps * largest
        )
    return found
