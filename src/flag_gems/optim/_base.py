"""What the optimizers share. They update tables themselves, and pass other parameters to the class they extend."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.common.dtypes import computed_in, rounds
from ..kernels.tables.rules import Rule
from ..modules._tables.gradient import TableGradient, by_rows
from ..modules._tables.instances import ids_of_tables, is_retired
from ..modules._tables.shards import local_part, mesh_of, whole_of
from ..modules._tables.terms import Terms
from ..runtime.compat.dispatcher import hide_from_compile, outside_compile
from ._updates import update_table, update_tables

Group = dict[str, Any]


class Update(NamedTuple):
    table: Tensor
    group: Group
    state: dict[str, Any]
    rule: Rule
    source: Terms | Tensor  # or the gradient of this rank's rows


class TableOptimizer(torch.optim.Optimizer):
    """It comes first among a class's bases."""

    _STATE: tuple[str, ...] = ()  # the tensors that the rule takes, all of at least fp32
    _IS_ROWWISE = False  # whether they have one number for each row

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._step_supports_amp_scaling = False  # or with `fused=True`, GradScaler would leave its work to `step`
        tables = ids_of_tables()
        for group in self.param_groups if self._STATE else ():  # now, since checkpoints are loaded into what exists
            for table in (parameter for parameter in group["params"] if id(parameter) in tables):
                self.state.pop(table, None)
                self._state_of(table, group)

    def _rule(self, group: Group, step: int) -> Rule:
        raise NotImplementedError

    def _first_value(self, group: Group) -> float:
        return group.get("initial_accumulator_value", 0.0)

    def _first_step(self) -> Any:
        return 0

    def _count_step(self, states: Sequence[dict[str, Any]]) -> None:
        for state in states:
            if "step" in state:
                state["step"] += 1

    def _takes_terms(self, group: Group) -> bool:
        """Whether only the rows that have a gradient change."""
        return True

    def _direction(self, update: Update, gradient: Tensor) -> Tensor:
        """What the rule takes for the gradient."""
        decay = update.group.get("weight_decay")
        return gradient + update.rule.sign * decay * local_part(update.table) if decay else gradient

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return (_step_outside if torch.compiler.is_compiling() else _step)(self, closure)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch's would round the state of a 16-bit table to 16 bits."""
        super().load_state_dict(state_dict)
        tables, chain = ids_of_tables(), itertools.chain.from_iterable
        keys, parameters = (
            chain(g["params"] for g in groups) for groups in (state_dict["param_groups"], self.param_groups)
        )
        for key, parameter in zip(keys, parameters, strict=True):
            for name, value in state_dict["state"].get(key, {}).items() if id(parameter) in tables else ():
                if isinstance(value, Tensor) and name == "step":
                    self.state[parameter][name] = value.cpu()
                elif isinstance(value, Tensor) and rounds(parameter.dtype):
                    self.state[parameter][name] = value.to(parameter.device, torch.float32)

    def _state_of(self, table: Tensor, group: Group) -> dict[str, Any]:
        if not (self._STATE or group.get("momentum") or rounds(table.dtype)):
            return {}
        state, dtype = self.state[table], computed_in(table.dtype)
        if "step" not in state and (self._STATE or rounds(table.dtype)):
            state["step"] = self._first_step()
        shape, mesh = table.shape[:1] if self._IS_ROWWISE else table.shape, mesh_of(table)
        for name in self._STATE:
            if (value := state.get(name)) is None:
                own = local_part(table.detach()).shape[: len(shape)]
                value = torch.full(own, self._first_value(group), dtype=dtype, device=table.device)
                state[name] = value if mesh is None else whole_of(value, mesh, shape)
            elif value.shape != shape or mesh_of(value) != mesh:
                raise RuntimeError(
                    f"The state {name!r} of shape {list(value.shape)} does not fit its table of {list(table.shape)}. "
                    "Load only a checkpoint of the same tables, and a sharded one with torch.distributed.checkpoint."
                )
            elif value.dtype != dtype or value.device != table.device:
                state[name] = value.to(table.device, dtype)
        return state

    def _prepare(self, table: Tensor, group: Group, rules: dict[tuple[int, bool], Rule]) -> Update:
        """Raises whatever the update would, before any has been made."""
        gradient: Any = table.grad
        source: Any = None
        if type(gradient) is not TableGradient:
            source = by_rows(gradient)
        elif gradient.dtype != table.dtype or gradient.shape != table.shape or gradient.device != table.device:
            raise RuntimeError("A table has changed its dtype, shape or device since its gradient was computed.")
        elif (pending := gradient.pending).rest is None and self._takes_terms(group) and (source := pending.terms()):
            source.borrowed.read()
        else:
            source = pending.local()
        self._check(group, is_sparse=type(source) is Terms or source.is_sparse)
        state = self._state_of(table, group)
        if (key := (int(state.get("step", 0)) + 1, rounds(table.dtype))) not in rules:
            rules[key] = self._rule_at(group, *key)
            if table.is_cuda and torch.cuda.is_current_stream_capturing():  # pragma: no cover - needs a GPU
                _check_capturable(rules[key], self._rule_at(group, key[0] + 1, key[1]))
        return Update(table, group, state, rules[key], source)

    def _check(self, group: Group, is_sparse: bool) -> None:
        if is_sparse and group.get("weight_decay"):
            raise RuntimeError("weight_decay option is not compatible with sparse gradients")
        if group.get("differentiable"):
            raise RuntimeError("differentiable=True is not supported for the tables of an EmbeddingBagCollection")

    def _rule_at(self, group: Group, step: int, is_rounded: bool) -> Rule:
        """The step seeds the rounding, so that a resumed run repeats the bits of one that never stopped."""
        return self._rule(group, step)._replace(sign=-1.0 if group.get("maximize") else 1.0, seed=step * is_rounded)

    def _step_others(self, groups: list[Group]) -> None:
        # The hooks of `step` have run already.
        step = inspect.unwrap(super().step.__func__, stop=lambda function: not hasattr(function, "hooked"))  # type: ignore[attr-defined]
        whole, self.param_groups = self.param_groups, groups
        try:
            step(self)
        finally:
            self.param_groups = whole


def _check_capturable(rule: Rule, next_rule: Rule) -> None:
    if rule != next_rule:
        raise RuntimeError(
            "A CUDA graph cannot capture this step, because it depends on how many came before it. That is so for "
            "SparseAdam, for lr_decay and for 16-bit tables. Call step() outside the graph."
        )


def _step(optimizer: TableOptimizer, closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        loss = None if closure is None else closure()
    updates, others, tables = [], [], None
    with torch.no_grad():
        for group in optimizer.param_groups:
            rules: dict[tuple[int, bool], Rule] = {}
            rest = []
            for parameter in group["params"]:
                if type(gradient := parameter.grad) is not TableGradient and is_retired(parameter):
                    raise RuntimeError("This optimizer's tables have been replaced. Create it after calling shard().")
                if gradient is None:
                    continue
                if type(gradient) is TableGradient or id(parameter) in (tables := tables or ids_of_tables()):
                    updates.append(optimizer._prepare(parameter, group, rules))
                else:
                    rest.append(parameter)
            others += [group | {"params": rest}] if rest else []
    if others:
        optimizer._step_others(others)
    if updates:
        with torch.no_grad():
            _apply(optimizer, updates)
    return loss


def _apply(optimizer: TableOptimizer, updates: Sequence[Update]) -> None:
    optimizer._count_step([update.state for update in updates])
    passes: dict[tuple[Terms, Rule], dict[int, list[Tensor]]] = {}
    for update in updates:
        tensors = [update.table, *[update.state[name] for name in optimizer._STATE]]
        if mesh_of(update.table) is not None:
            torch.autograd.graph.increment_version(tensors)
            tensors = list(map(local_part, tensors))
        if isinstance(update.source, Terms):
            passes.setdefault((update.source, update.rule), {})[update.table.grad.pending.table] = tensors  # type: ignore[union-attr]
        else:
            update_table(tensors, optimizer._direction(update, update.source), update.rule)
    for (terms, rule), tables in passes.items():
        update_tables(terms.layout, terms, tables, rule)
        terms.borrowed.is_applied = True


_step_outside = outside_compile(_step)
hide_from_compile(_step)
