"""Small graphs, and `gather_reduce` as one would write it without us."""

import functools

import torch

from ..accuracy_utils import data, gems_assert_equal, indices

REDUCTIONS = "sum", "mean", "amax", "amin"


def written_out(x, src, dst, size, weight=None, reduce="sum", replaced=0):
    terms = x.index_select(0, src)
    if weight is not None:
        terms = terms * weight.view(*weight.shape, *[1] * (x.dim() - weight.dim()))
    index = dst.long().view(-1, *[1] * (x.dim() - 1)).expand_as(terms)
    out = terms.new_zeros(size, *x.shape[1:])
    out = out.index_fill(0, dst.long(), replaced) if replaced else out
    return out.scatter_reduce(0, index, terms, reduce, include_self=False)


# PyTorch gives a replaced value a share of the gradient if it ties with the extreme, which this one never does.
reference = functools.partial(written_out, replaced=0.3)


def graph(features=(6,), heads=(), dtype=torch.float32, nodes=7, edges=40, size=9):
    """Whole numbers, so that sums are exact and extremes tie. The last two rows of the result get no edge."""
    weight = None if heads is None else data((edges, *heads), dtype, limit=2)
    return data((nodes, *features), dtype), indices(nodes, (edges,)), indices(size - 2, (edges,)), size, weight


def with_gradients(function, x, src, dst, size, weight, reduce="sum"):
    """The result, and its gradients to `x` and the weight."""
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weight) if tensor is not None]
    out = function(leaves[0], src, dst, size, None if weight is None else leaves[1], reduce)
    grad = (torch.arange(out.numel(), device=out.device) % 5 - 2).view(out.shape).to(out.dtype)
    return out, *torch.autograd.grad(out, leaves, grad)


def assert_as_written_out(function, *arguments):
    """Against float64. Only a division may round, since the data are whole numbers."""
    found = with_gradients(function, *arguments)
    exact = [a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in arguments]
    for ours, expected in zip(found, with_gradients(reference, *exact), strict=True):
        if arguments[5:] in ((), ("sum",)):
            gems_assert_equal(ours, expected.to(ours.dtype))
        else:
            largest = max(1, expected.abs().max().item()) if expected.numel() else 1
            allowed = max(2 * torch.finfo(ours.dtype).eps, 1e-5) * largest
            torch.testing.assert_close(ours.double(), expected, rtol=0, atol=allowed)
    return found
