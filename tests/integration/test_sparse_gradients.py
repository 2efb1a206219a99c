"""Whole steps on tables with `sparse=True`."""

import copy
import warnings

import pytest
import torch
from torch import nn

import flag_gems

from ..accuracy_utils import DEVICE, gems_assert_equal, indices

ROWS, READ, PADDING = 30, 12, 3

TABLES = {
    "embedding": lambda **options: nn.Embedding(ROWS, 8, **options),
    "sum": lambda **options: nn.EmbeddingBag(ROWS, 8, mode="sum", **options),
    "mean": lambda **options: nn.EmbeddingBag(ROWS, 8, mode="mean", **options),
}
OPERATORS = {
    "SGD": {"sparse_add"},
    "Adagrad": {"coalesce", "sparse_mask", "sparse_add"},
    "SparseAdam": {"coalesce", "sparse_mask", "sparse_add"},
}


def train(table, optimizer, batches, scaler=None):
    """Each step accumulates two gradients."""
    stepper = getattr(torch.optim, optimizer)(table.parameters(), lr=0.1)
    scaler = scaler or torch.amp.GradScaler(DEVICE, enabled=False)
    for batch in batches:
        stepper.zero_grad()
        for half in batch.chunk(2):
            scaler.scale(table(half).sin().sum()).backward()
        scaler.step(stepper)
        scaler.update()
    return table.weight.detach()


@pytest.mark.parametrize("optimizer", OPERATORS)
@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("padding", [None, PADDING])
def test_steps_match_native_and_move_only_the_rows_that_were_read(optimizer, kind, padding):
    table = TABLES[kind](sparse=True, padding_idx=padding, device=DEVICE)
    batches = [indices(READ, (4, length)) for length in (5, 7)]
    expected = train(copy.deepcopy(table), optimizer, batches)
    with flag_gems.use_gems(strict=True) as gems:
        found, again = (train(trained := copy.deepcopy(table), optimizer, batches) for _ in range(2))
    assert gems.report().keys() >= OPERATORS[optimizer]
    assert not any(row["native"] for row in gems.report().values())
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    gems_assert_equal(found, again)
    unread = [*range(READ, ROWS), *[PADDING] * bool(padding)]
    gems_assert_equal(found[unread], table.weight.detach()[unread])
    gradient = trained.weight.grad
    torch.sparse_coo_tensor(gradient._indices(), gradient._values(), gradient.shape, check_invariants=True)


@pytest.mark.parametrize("scale", [2.0**10, float("inf")])
def test_a_grad_scaler_steps_or_skips(scale):
    table, batches = TABLES["sum"](sparse=True, device=DEVICE), [indices(READ, (4, 5))]
    expected = train(copy.deepcopy(table), "Adagrad", batches, torch.amp.GradScaler(DEVICE, scale))
    with flag_gems.use_gems(strict=True):
        found = train(copy.deepcopy(table), "Adagrad", batches, torch.amp.GradScaler(DEVICE, scale))
    torch.testing.assert_close(found, expected)
    assert torch.equal(found, table.weight) == (scale == float("inf"))


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", OPERATORS)
@pytest.mark.parametrize("padding", [None, PADDING])
def test_the_host_waits_no_more_often_than_native(optimizer, padding):
    table, batches = TABLES["sum"](sparse=True, padding_idx=padding, device=DEVICE), [indices(READ, (4, 5))]

    def waits():
        train(table, optimizer, batches)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                train(table, optimizer, batches)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in seen)

    # Native's `coalesce` waits inside Thrust, which the debug mode does not see.
    allowed = waits() + ("coalesce" in OPERATORS[optimizer])
    with flag_gems.use_gems(strict=True):
        assert waits() <= allowed
