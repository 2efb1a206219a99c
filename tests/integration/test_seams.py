"""Each subject of seams.py, crossed with the places where PyTorch's users put things, against dense float64."""

import contextlib
import gc
import itertools
import random
from typing import NamedTuple

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import flag_gems

from ..accuracy_utils import DEVICE
from ..conftest import ALL_SAMPLES
from .seams import SUBJECTS

SHARE = 60 if ALL_SAMPLES else 2  # of each subject's cells


class Cell(NamedTuple):
    checkpoint: str | None
    inside: str  # the phases that run in a context: the forward, the recomputation and the backward
    autocast: bool
    hooks: bool
    edits: str | None  # which input is edited in place after the call
    asks: str

    def __str__(self):
        flags = [name for name in ("autocast", "hooks") if getattr(self, name)] + [f"edits {self.edits}"] * bool(
            self.edits
        )
        return "-".join([self.checkpoint or "plain", self.inside or "outside", *flags, self.asks])


PHASES = ["".join(chosen) for count in range(4) for chosen in itertools.combinations("frb", count)]
KINDS = [None, "reentrant", "non_reentrant"]
AXES = KINDS, PHASES, [False, True], [False, True], [None, "first", "last"], ["backward", "grad", "second"]
GRID = [
    cell
    for cell in itertools.starmap(Cell, itertools.product(*AXES))
    # PyTorch's reentrant checkpoints take only `backward()`.
    if (cell.checkpoint or "r" not in cell.inside) and (cell.checkpoint != "reentrant" or cell.asks == "backward")
]


def cells_of(name):
    subject = SUBJECTS[name]
    cells = [cell for cell in GRID if "f" in cell.inside or not subject.needs_context]
    cells = [cell for cell in cells if cell.asks != "second" or subject.is_twice_differentiable]
    return [pytest.param(name, cell, id=f"{name}-{cell}") for cell in random.Random(name).sample(cells, SHARE)]


def context(is_inside):
    return flag_gems.use_gems() if is_inside else contextlib.nullcontext()


def run(function, values, cell):
    """The result and the gradients, the loss, and the memory of the tensors that the function was given."""
    leaves, calls, given = [value.clone().requires_grad_() for value in values], itertools.count(), []

    def body(*leaves):
        inputs = [leaf * 1 for leaf in leaves]
        given.extend(StorageWeakRef(tensor.untyped_storage()) for tensor in inputs)
        if cell.hooks and inputs[0].requires_grad:
            inputs[0].register_hook(lambda grad: grad if grad is None else 2 * grad)
        is_recomputed = next(calls) > 0
        with context(is_recomputed and "r" in cell.inside), torch.autocast(DEVICE, torch.bfloat16, cell.autocast):
            result = function(*inputs).to(leaves[0].dtype) * 1
        if cell.edits:
            inputs[0 if cell.edits == "first" else -1].add_(1)
        return result

    with context("f" in cell.inside):
        result = (
            checkpoint(body, *leaves, use_reentrant=cell.checkpoint == "reentrant")
            if cell.checkpoint
            else body(*leaves)
        )
    weights = torch.arange(result.numel(), device=DEVICE).remainder(3).view(result.shape) - 1
    loss = (result * (result if cell.asks == "second" else weights)).sum()
    with context("b" in cell.inside):
        if cell.asks == "second":
            loss = sum(first.sum() for first in torch.autograd.grad(loss, leaves, create_graph=True))
        if cell.asks == "grad":
            gradients = torch.autograd.grad(loss, leaves)
        else:
            loss.backward()
            gradients = [leaf.grad for leaf in leaves]
    return [result.detach(), *gradients], loss, given


def drawn(shape):
    """Exact in bfloat16, and distinct enough that no extreme is a tie."""
    odd = torch.tensor([1, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61], device=DEVICE)
    order = torch.randperm(torch.Size(shape).numel(), device=DEVICE)
    return (odd[order % len(odd)] / 32 * (1 - 2 * (order % 2))).view(shape)


def is_refused(function, values, cell):
    try:
        run(function, values, cell)
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return True
    return False


@pytest.mark.usefixtures("unmeasured", "any_size_is_fused")
@pytest.mark.parametrize(("name", "cell"), [case for name in SUBJECTS for case in cells_of(name)])
def test_seams(name, cell):
    subject, plain = SUBJECTS[name], Cell(None, "", False, cell.hooks, None, cell.asks)
    values, dense = [drawn(shape) for shape in subject.shapes], subject.dense or subject.function
    exact = [value.double() for value in values]
    # Where PyTorch keeps the input, as it does both factors of a sparse product, an edit may be refused.
    may_refuse = cell.edits and (
        subject.is_sparse or subject.keeps_inputs or is_refused(dense, exact, plain._replace(edits=cell.edits))
    )
    if may_refuse and (cell.checkpoint == "non_reentrant" or is_refused(subject.function, values, cell)):
        cell = cell._replace(edits=None)  # under such a checkpoint, PyTorch notices no edit

    found, kept_loss, given = run(subject.function, values, cell)
    for ours, expected in zip(found, run(dense, exact, plain)[0], strict=True):
        tolerance = (0.03 if cell.autocast else 1e-5) * (1 + float(expected.abs().max()))
        ours = ours.to_dense() if subject.has_sparse_gradients else ours
        torch.testing.assert_close(ours.double(), expected, atol=tolerance, rtol=0)
    if cell.asks != "second":  # of whose first graph PyTorch keeps the parts that the second did not pass
        if not all(memory.expired() for memory in given):
            gc.collect()
        assert kept_loss.grad_fn
        assert all(memory.expired() for memory in given)
