"""Applies a rule to tables: to all at once in our kernels, or to one after another in PyTorch's operators."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.common.dtypes import rounds
from ..kernels.tables.rules import EVERY_ROW, Rule
from ..modules._tables.layout import Layout
from ..modules._tables.operators import apply_rule, either
from ..modules._tables.terms import Terms


def _all_at_once(layout: Layout, terms: Terms, numbers: Sequence[int], tensors: Sequence[Tensor], rule: Rule) -> None:
    """Of the tables of these numbers. `tensors` has all their weights, then each state."""
    targets = layout.targets_of(numbers, tensors, rule.NAME == "rowwise_adagrad")
    apply_rule(layout, tensors[0], targets, terms.arguments, rule)
    torch.autograd.graph.increment_version(tensors)


def _one_by_one(_: Layout, terms: Terms, numbers: Sequence[int], tensors: Sequence[Tensor], rule: Rule) -> None:
    for place, number in enumerate(numbers):
        update_table(tensors[place :: len(numbers)], terms.of_table(number), rule)


update_tables = either(_all_at_once, _one_by_one)


def update_table(tensors: Sequence[Tensor], gradient: Tensor, rule: Rule) -> None:
    """As kernels/tables/rules.py. The gradient is dense, or coalesced with whole rows."""
    weight, *state = tensors
    gradient = gradient.to_dense() if rule.NAME in EVERY_ROW else gradient
    rows, direction = (gradient.indices()[0], gradient.values()) if gradient.is_sparse else (..., gradient)
    direction = rule.sign * direction
    if rule.NAME == "adagrad":
        state[0][rows] = total = state[0][rows] + direction.square()
        direction /= total.sqrt() + rule.eps
    elif rule.NAME == "rowwise_adagrad":
        state[0][rows] = total = state[0][rows] + direction.square().mean(1)
        direction /= (total.sqrt() + rule.eps)[:, None]
    elif rule.NAME == "adam":
        state[0][rows] = mean = state[0][rows].lerp(direction, rule.first)
        state[1][rows] = total = state[1][rows].lerp(direction.square(), rule.second)
        direction = mean / (total.sqrt() + rule.eps)
    elif rule.NAME in EVERY_ROW:
        velocity = state[0].mul_(rule.first).add_(direction, alpha=rule.second)
        direction = direction.add_(velocity, alpha=rule.first) if rule.NAME == "nesterov" else velocity
    exact = weight[rows] - rule.rate * direction
    weight[rows] = _rounded_at_random(exact, weight.dtype, rule.seed) if rounds(weight.dtype) else exact


def _rounded_at_random(exact: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    noise = torch.rand(exact.shape, generator=torch.Generator(exact.device).manual_seed(seed), device=exact.device)
    nearest = exact.to(dtype)
    other = torch.nextafter(nearest, torch.where(exact > nearest, math.inf, -math.inf).to(dtype))
    return torch.where(noise * (other.float() - nearest).abs() < (exact - nearest).abs(), other, nearest)
