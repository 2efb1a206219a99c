"""Each optimizer's state, and the numbers of its rule."""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..kernels.common.dtypes import computed_in
from ..kernels.tables.rules import Rule
from ..modules._tables.instances import ids_of_tables
from ..modules._tables.shards import mesh_of
from ..runtime.compat.tensors import increment_each
from ._base import Group, State, TableOptimizer, misfit, next_step

BUFFER = "momentum_buffer"


class SGD(TableOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`, for tables and any other parameters. With momentum, each step changes every row."""

    def _rule(self, group: Group, state: State) -> Rule:
        if not group["momentum"]:
            return Rule("sgd", float(group["lr"]))
        share = 1.0 if state.get(BUFFER) is None else 1.0 - group["dampening"]
        name = "nesterov" if group["nesterov"] else "momentum"
        return Rule(name, float(group["lr"]), first=float(group["momentum"]), second=share)

    def _stage_of(self, state: State) -> Hashable:
        return next_step(state), state.get(BUFFER) is None

    def _states_of(self, tables: Sequence[Tensor], group: Group) -> list[State]:
        states = super()._states_of(tables, group)
        for table, state in zip(tables, states, strict=True) if group["momentum"] else ():
            if (buffer := state.get(BUFFER)) is not None:
                if buffer.shape != table.shape or mesh_of(buffer) != mesh_of(table):
                    raise misfit(BUFFER, buffer, table.shape)
                dense = buffer.to_dense() if buffer.is_sparse else buffer  # as PyTorch's checkpoints have it
                state[BUFFER] = dense.to(table.device, computed_in(table.dtype))
        return states

    def _tensors_of(self, tables: Sequence[Tensor], states: Sequence[State], group: Group) -> list[Tensor]:
        """A new buffer is stored only after its first step, which has no dampening."""
        tensors, dtype = list(tables), computed_in(tables[0].dtype)
        for table, state in zip(tables, states, strict=True) if group["momentum"] else ():
            tensors.append(torch.zeros_like(table, dtype=dtype) if state.get(BUFFER) is None else state[BUFFER])
        return tensors

    def _record_step(self, states: Sequence[State], tensors: Sequence[Tensor]) -> None:
        super()._record_step(states, tensors)
        for state, buffer in zip(states, tensors[len(states) :], strict=False):
            state[BUFFER] = buffer


class Adagrad(TableOptimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, for tables and any other parameters."""

    _STATE = ("sum",)

    def _rule(self, group: Group, state: State) -> Rule:
        return _adagrad("adagrad", group, state)

    def _first_value(self, group: Group) -> float:
        return self.defaults["initial_accumulator_value"]  # PyTorch ignores a group's own

    def _first_step(self) -> Tensor:
        return torch.zeros((), dtype=torch.float32, device="cpu")

    def _record_step(self, states: Sequence[State], tensors: Sequence[Tensor]) -> None:
        increment_each([state["step"] for state in states])


class SparseAdam(TableOptimizer, torch.optim.SparseAdam):
    """`torch.optim.SparseAdam`, for tables and any other parameters that have sparse gradients."""

    _STATE = "exp_avg", "exp_avg_sq"

    def _rule(self, group: Group, state: State) -> Rule:
        (first, second), step = map(float, group["betas"]), next_step(state)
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

    def _rule(self, group: Group, state: State) -> Rule:
        return _adagrad("rowwise_adagrad", group, state)

    def _step_others(self, groups: list[Group]) -> None:
        raise RuntimeError(NO_TABLE)


NO_TABLE = "RowwiseAdagrad takes only the tables of an EmbeddingBagCollection. Give the rest to another optimizer."


def _adagrad(name: str, group: Group, state: State) -> Rule:
    slowing = group["lr_decay"] and (next_step(state) - 1) * group["lr_decay"]
    return Rule(name, float(group["lr"]) / (1 + slowing), float(group["eps"]))
