"""Knows all collections, so that optimizers and DDP can tell their tables from other parameters."""

import functools
import weakref
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .shards import mesh_of

_collections: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def follow(collection: nn.Module) -> None:
    _watch_wrappers()
    _collections.add(collection)


def ids_of_tables() -> set[int]:
    return {id(bag.weight) for collection in list(_collections) for bag in collection.children()}


def retire(table: Any) -> None:
    """Its shards have taken its place, so an optimizer or a tied layer that still holds it would train a stale copy."""
    _watch_optimizers()
    vars(table)["_flag_gems_is_retired"] = True
    if table.requires_grad:
        table.register_hook(_refuse_gradient)


def _refuse_gradient(_: Any) -> None:
    raise RuntimeError("A layer still uses a table that shard() has replaced. Tie their weights after calling shard().")


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_step)


def _refuse_step(optimizer: Any, *_: Any) -> None:
    if any(hasattr(own, "_flag_gems_is_retired") for group in optimizer.param_groups for own in group["params"]):
        raise RuntimeError("This optimizer's tables have been replaced. Create it after calling shard().")


@functools.cache
def _watch_wrappers() -> None:
    nn.modules.module.register_module_module_registration_hook(_keep_out_of_ddp)


def _keep_out_of_ddp(parent: Any, name: str, model: nn.Module) -> None:
    if not (isinstance(parent, DistributedDataParallel) and name == "module"):
        return
    tables = ids_of_tables()
    for path, parameter in model.named_parameters(remove_duplicate=False):
        if id(parameter) in tables and mesh_of(parameter) is not None:
            parent.parameters_to_ignore.add(path)
        elif id(parameter) in tables and parameter.requires_grad and path not in parent.parameters_to_ignore:
            raise RuntimeError(
                f"DistributedDataParallel cannot average the gradient of {path}, a table of an EmbeddingBagCollection. "
                "Call shard(mesh) on the collection before you wrap the model."
            )
