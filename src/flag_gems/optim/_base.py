"""What the optimizers share. They update tables themselves, and pass other parameters to the class they extend."""

import inspect
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.common.dtypes import computed_in, rounds
from ..kernels.tables.rules import Rule
from ..modules._tables.gradient import TableGradient, by_rows
from ..modules._tables.instances import ids_of_tables
from ..modules._tables.shards import local_part, mesh_of, whole_of
from ..modules._tables.terms import Terms
from ..runtime.compat import cuda
from ..runtime.compat.dispatcher import hide_from_compile, outside_compile
from ._updates import update_table, update_tables

Group = dict[str, Any]
State = dict[str, Any]


class Update(NamedTuple):
    """Of tables that share their terms and their rule, or of one table that has a gradient of its own."""

    source: Terms | Tensor  # the latter of this rank's rows
    group: Group
    rule: Rule
    numbers: Sequence[int]  # of the tables among the terms
    tables: Sequence[Tensor]
    states: Sequence[State]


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
                self._states_of([table], group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return (_step_outside if torch.compiler.is_compiling() else _step)(self, closure)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch's would round the state of a 16-bit table to 16 bits."""
        super().load_state_dict(state_dict)
        tables, both = ids_of_tables(), (state_dict["param_groups"], self.param_groups)
        keys, parameters = (itertools.chain(*[group["params"] for group in groups]) for groups in both)
        for key, parameter in zip(keys, parameters, strict=True):
            for name, value in state_dict["state"].get(key, {}).items() if id(parameter) in tables else ():
                if isinstance(value, Tensor) and name == "step":
                    self.state[parameter][name] = value.cpu()
                elif isinstance(value, Tensor) and rounds(parameter.dtype):
                    self.state[parameter][name] = value.to(parameter.device, torch.float32)

    # What each optimizer says for itself.

    def _rule(self, group: Group, state: State) -> Rule:
        """Of the next step."""
        raise NotImplementedError

    def _stage_of(self, state: State) -> Hashable:
        """Tables for which this is equal get one rule."""
        return next_step(state)

    def _first_value(self, group: Group) -> float:
        return group.get("initial_accumulator_value", 0.0)

    def _first_step(self) -> Any:
        return 0

    def _record_step(self, states: Sequence[State], tensors: Sequence[Tensor]) -> None:
        """`tensors` are those of `_tensors_of`, which have been updated."""
        for state in states:
            if "step" in state:
                state["step"] += 1

    def _check(self, group: Group, is_sparse: bool) -> None:
        if is_sparse and group.get("weight_decay"):
            raise RuntimeError("weight_decay option is not compatible with sparse gradients")
        if group.get("differentiable"):
            raise RuntimeError("differentiable=True is not supported for the tables of an EmbeddingBagCollection")

    def _step_others(self, groups: list[Group]) -> None:
        # The hooks of `step` have run already.
        step = inspect.unwrap(super().step.__func__, stop=lambda function: not hasattr(function, "hooked"))  # type: ignore[attr-defined]
        whole, self.param_groups = self.param_groups, groups
        try:
            step(self)
        finally:
            self.param_groups = whole

    # A small step is mostly the host's time in these loops, so they do what they can once for all tables.

    def _prepare(self, source: Terms | Tensor, tables: dict[int, Tensor], group: Group) -> Iterator[Update]:
        """Raises whatever the update would, before any has been made."""
        numbers, weights = tuple(tables), tuple(tables.values())
        if isinstance(source, Terms):
            source.check(numbers, weights)
        self._check(group, is_sparse=isinstance(source, Terms) or source.is_sparse)
        first, states = weights[0], self._states_of(weights, group)

        def rule_for(state: State) -> Rule:
            """The step seeds the rounding, so that a resumed run repeats the bits of one that never stopped."""
            seed = next_step(state) if rounds(first.dtype) else 0
            return self._rule(group, state)._replace(sign=sign_of(group), seed=seed)

        needs_count = rounds(first.dtype) or group.get("lr_decay") or "betas" in group
        if needs_count and cuda.is_capturing(first.device):
            raise RuntimeError(
                "A CUDA graph cannot capture this step, because it depends on how many came before it. That is so for "
                "SparseAdam, for lr_decay and for 16-bit tables. Call step() outside the graph."
            )
        if not (needs_count or group.get("dampening")):
            yield Update(source, group, rule_for(states[0]), numbers, weights, states)
            return
        by_stage: dict[Hashable, list[Any]] = {}
        for member in zip(numbers, weights, states, strict=True):
            by_stage.setdefault(self._stage_of(member[2]), []).append(member)
        for members in by_stage.values():
            yield Update(source, group, rule_for(members[0][2]), *zip(*members, strict=True))

    def _states_of(self, tables: Sequence[Tensor], group: Group) -> list[State]:
        """The tables have one dtype, device and mesh."""
        counts = self._STATE or rounds(tables[0].dtype)
        if not (counts or group.get("momentum")):
            return [{}] * len(tables)
        states = list(map(self.state.__getitem__, tables))
        for state in states if counts else ():
            if "step" not in state:
                state["step"] = self._first_step()
        if self._STATE:
            self._make_ready(tables, states, group)
        return states

    def _tensors_of(self, tables: Sequence[Tensor], states: Sequence[State], group: Group) -> list[Tensor]:
        return [*tables, *[state[name] for name in self._STATE for state in states]]

    def _make_ready(self, tables: Sequence[Tensor], states: Sequence[State], group: Group) -> None:
        dtype, device, mesh = computed_in(tables[0].dtype), tables[0].device, mesh_of(tables[0])
        for table, state in zip(tables, states, strict=True):
            shape = table.shape[:1] if self._IS_ROWWISE else table.shape
            for name in self._STATE:
                if (value := state.get(name)) is None:
                    own = local_part(table.detach()).shape[: len(shape)]
                    value = torch.full(own, self._first_value(group), dtype=dtype, device=device)
                    state[name] = value if mesh is None else whole_of(value, mesh, shape)
                elif value.shape != shape or mesh_of(value) != mesh:
                    raise misfit(name, value, shape)
                elif value.dtype != dtype or value.device != device:
                    state[name] = value.to(device, dtype)

    def _apply(self, update: Update) -> None:
        source, group, rule, numbers, tables, states = update
        tensors = local = self._tensors_of(tables, states, group)
        if mesh_of(tables[0]) is not None:
            torch.autograd.graph.increment_version(tables)
            local = list(map(local_part, tensors))
        if isinstance(source, Terms):
            update_tables(source.layout, source, numbers, local, rule)
        else:
            decay = group.get("weight_decay")  # the rule applies its sign to this too
            update_table(local, source + rule.sign * decay * local[0] if decay else source, rule)
        self._record_step(states, tensors)  # only now, since `strict` may have refused the update


def misfit(name: str, state: Tensor, shape: Sequence[int]) -> RuntimeError:
    return RuntimeError(
        f"The state {name!r} of shape {list(state.shape)} does not fit its table of {list(shape)}. "
        "Load only a checkpoint of the same tables, and a sharded one by torch.distributed.checkpoint."
    )


def next_step(state: State) -> int:
    return int(state.get("step", 0)) + 1


def sign_of(group: Group) -> float:
    return -1.0 if group.get("maximize") else 1.0


def _divide(group: Group) -> tuple[list[tuple[Terms | Tensor, dict[int, Tensor]]], list[Tensor]]:
    """The tables that have a gradient, by its source, and the other parameters that have one."""
    shared: dict[Terms, dict[int, Tensor]] = {}
    alone, others, known = [], [], None
    for parameter in group["params"]:
        if type(gradient := parameter.grad) is TableGradient:
            if (pending := gradient.pending).rest is None and (terms := pending.terms()):
                shared.setdefault(terms, {})[pending.table] = parameter
            else:
                alone.append((pending.local(), {0: parameter}))
        elif gradient is not None and id(parameter) in (known := known or ids_of_tables()):
            alone.append((by_rows(gradient), {0: parameter}))
        elif gradient is not None:
            others.append(parameter)
    return [*shared.items(), *alone], others


def _step(optimizer: TableOptimizer, closure: Callable[[], Any] | None) -> Any:
    loss = None if closure is None else torch.enable_grad()(closure)()
    updates, rest = [], []
    with torch.no_grad():
        for group in optimizer.param_groups:
            sources, others = _divide(group)
            updates += [update for source in sources for update in optimizer._prepare(*source, group)]
            rest += [group | {"params": others}] if others else []
        if rest:
            optimizer._step_others(rest)
        for update in updates:
            optimizer._apply(update)
    return loss


_step_outside = outside_compile(_step)
hide_from_compile(_step)
