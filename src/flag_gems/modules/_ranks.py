"""Keeps one pattern on all ranks that train a layer together. DDP and FSDP2 themselves look only at its values."""

import functools
import hashlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ._indices import unguarded

_layers: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[nn.Module]] = weakref.WeakKeyDictionary()


def follow(layer: nn.Module) -> None:
    """From now on, DDP tells us when it wraps this layer."""
    _watch_wrappers()
    _layers[layer] = weakref.WeakSet()


def has_wrapper(layer: nn.Module) -> bool:
    return bool(_layers.get(layer))


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


@torch.no_grad()
def agree_on_shards(layer: Any, shards: Any) -> None:
    """Before the DTensor `shards` replaces the layer's values."""
    mesh = shards.device_mesh
    if mesh.get_coordinate() is not None and _agree(layer, mesh.get_all_groups(), torch.device(mesh.device_type)):
        from torch.distributed.tensor import distribute_tensor

        shards.copy_(distribute_tensor(layer.values.detach(), mesh, shards.placements))


@functools.cache
def _watch_wrappers() -> None:
    nn.modules.module.register_module_module_registration_hook(_note_wrapper)


def _note_wrapper(parent: Any, name: str, _: Any) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module":
        owners = {id(layer._parameters.get("values")): layer for layer in list(_layers)}
        for parameter in getattr(parent, "_module_parameters", ()):  # in the same order on every rank
            if (layer := owners.get(id(parameter))) is not None:
                _agree(layer, [parent.process_group], parameter.device)
                _layers[layer].add(parent)


@torch.no_grad()
def _agree(layer: Any, groups: Sequence[Any], device: torch.device) -> bool:
    """If the patterns differ, every rank takes the first one's, with its values, and this returns True."""
    pattern, is_meta = (layer.crow_indices, layer.col_indices), layer.col_indices.is_meta
    content = b"" if is_meta else b"".join(part.cpu().numpy().tobytes() for part in pattern)
    facts = torch.tensor([*layer.values.shape, int.from_bytes(hashlib.sha256(content).digest()[:7], "big"), is_meta])
    extremes = torch.stack([facts, -facts]).to(device)
    for group in groups:
        distributed.all_reduce(extremes, distributed.ReduceOp.MAX, group)
    (*largest, most_hash, any_meta), (*smallest, least_hash, _) = extremes[0].tolist(), (-extremes[1]).tolist()
    if largest != smallest:
        raise RuntimeError(
            f"The ranks have pruned a BlockSparseLinear differently: its values range from {smallest} to {largest}. "
            "Prune the same weights on every rank, or load one checkpoint on all of them, before wrapping the model."
        )
    if any_meta or most_hash == least_hash:
        return False
    for group in groups:
        for part in layer.values, *pattern:
            _broadcast(part.detach(), group, device)
    return True


def _broadcast(tensor: Tensor, group: Any, device: torch.device) -> None:
    distributed.broadcast(sent := unguarded(tensor).to(device), group=group, group_src=0)
    tensor.copy_(sent)
