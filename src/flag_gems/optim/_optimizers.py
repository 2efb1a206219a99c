"""Each optimizer's state, and the numbers of its rule."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..kernels.common.dtypes import computed_in
from ..kernels.tables.rules import Rule
from ..modules._tables.instances import ids_of_tables
from ..modules._tables.shards import local_part, mesh_of, whole_of
from ..modules._tables.terms import Terms
from ..runtime.compat.tensors import add_each, increment_each, multiply_each
from ._base import Group, State, TableOptimizer, Update, misfit, sign_of
from ._updates import update_tables

BUFFER = "momentum_buffer"


class SGD(TableOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`, for tables and any other parameters. With momentum, each step changes every row."""

    def _rule(self, group: Group, step: int) -> Rule:
        return Rule("sgd", float(group["lr"]))

    def _states_of(self, tables: Sequence[Tensor], group: Group) -> list[State]:
        states = super()._states_of(tables, group)
        for table, state in zip(tables, states, strict=True) if group["momentum"] else ():
            if (buffer := state.get(BUFFER)) is not None:
                if buffer.shape != table.shape or mesh_of(buffer) != mesh_of(table):
                    raise misfit(BUFFER, buffer, table.shape)
                dense = buffer.to_dense() if buffer.is_sparse else buffer  # as PyTorch's checkpoints have it
                state[BUFFER] = dense.to(table.device, computed_in(table.dtype))
        return states

    def _apply(self, update: Update) -> None:
        """With momentum, the terms are added to the buffers as they would be to tables."""
        terms, group, rule, numbers, tables, states = update
        if not (group["momentum"] and isinstance(terms, Terms)):
            return super()._apply(update)
        by_share: dict[float, dict[int, Tensor]] = {}
        for number, table, state in zip(numbers, tables, states, strict=True):
            share = 1 if state.get(BUFFER) is None else 1 - group["dampening"]
            if state.get(BUFFER) is None:
                state[BUFFER] = torch.zeros_like(table)
            by_share.setdefault(share, {})[number] = local_part(state[BUFFER])
        buffers = [local_part(state[BUFFER]) for state in states]
        multiply_each(buffers, group["momentum"])
        for share, own in by_share.items():
            update_tables(terms.layout, terms, tuple(own), list(own.values()), rule._replace(rate=-float(share)))
        if group["nesterov"]:
            super()._apply(update)
        add_each(list(map(local_part, tables)), buffers, -rule.rate * (group["momentum"] if group["nesterov"] else 1))
        torch.autograd.graph.increment_version(tables)
        return None

    def _direction(self, gradient: Tensor, table: Tensor, state: State, group: Group) -> Tensor:
        gradient = super()._direction(gradient, table, state, group)
        if not group["momentum"]:
            return gradient
        gradient = sign_of(group) * gradient.to_dense()
        if (earlier := state.get(BUFFER)) is None:
            buffer = gradient
        else:
            buffer = local_part(earlier).mul_(group["momentum"]).add_(gradient, alpha=1 - group["dampening"])
        state[BUFFER] = buffer if (mesh := mesh_of(table)) is None else whole_of(buffer, mesh, table.shape)
        return sign_of(group) * (gradient.add(buffer, alpha=group["momentum"]) if group["nesterov"] else buffer)


class Adagrad(TableOptimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, for tables and any other parameters."""

    _STATE = ("sum",)

    def _rule(self, group: Group, step: int) -> Rule:
        return _adagrad("adagrad", group, step)

    def _first_value(self, group: Group) -> float:
        return self.defaults["initial_accumulator_value"]  # PyTorch ignores a group's own

    def _first_step(self) -> Tensor:
        return torch.zeros((), dtype=torch.float32, device="cpu")

    def _count_step(self, states: Sequence[State]) -> None:
        increment_each([state["step"] for state in states])


class SparseAdam(TableOptimizer, torch.optim.SparseAdam):
    """`torch.optim.SparseAdam`, for tables and any other parameters that have sparse gradients."""

    _STATE = "exp_avg", "exp_avg_sq"

    def _rule(self, group: Group, step: int) -> Rule:
        first, second = map(float, group["betas"])
        rate = float(group["lr"]) * math.sqrt(1 - second**step) / (1 - first**step)
        return Rule("adam", rate, float(group["eps"]), 1 - first, 1 - second)

    def _check(self, group: Group, is_sparse: bool) -> None:
        if not is_sparse:
            raise RuntimeError("SparseAdam does not support dense gradients, please consider Adam instead")


class RowwiseAdagrad(TableOptimizer):
    """Adagrad with one sum for each row, of the mean of its squared gradient. It takes only tables."""

    _STATE, _IS_ROWWISE = ("sum",), True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        *,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        maximize: bool = False,
    ) -> None:
        numbers = {"lr": lr, "lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value, "eps": eps}
        for name, value in numbers.items():
            if not value >= 0:
                raise ValueError(f"Invalid {name} value: {value}")
        super().__init__(params, numbers | {"maximize": maximize})

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if not ids_of_tables().issuperset(map(id, self.param_groups[-1]["params"])):
            self.param_groups.pop()
            raise ValueError(NO_TABLE)

    def _rule(self, group: Group, step: int) -> Rule:
        return _adagrad("rowwise_adagrad", group, step)

    def _step_others(self, groups: list[Group]) -> None:
        raise RuntimeError(NO_TABLE)


NO_TABLE = "RowwiseAdagrad takes only the tables of an EmbeddingBagCollection. Give the rest to another optimizer."


def _adagrad(name: str, group: Group, step: int) -> Rule:
    return Rule(name, float(group["lr"]) / (1 + (step - 1) * group["lr_decay"]), float(group["eps"]))
