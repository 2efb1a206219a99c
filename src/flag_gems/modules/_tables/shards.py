"""DTensors whose rows are split over a mesh. Their module is slow to import, so it is imported on use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.compat.tensors import PLAIN
from ...runtime.operand import contiguous_strides


def mesh_of(tensor: Any) -> Any:
    return None if type(tensor) in PLAIN else getattr(tensor, "device_mesh", None)


def rows_a_rank(rows: Any, mesh: Any) -> Any:
    """As DTensor splits them, which leaves the last ranks fewer or none."""
    return (rows + mesh.size() - 1) // mesh.size()


def local_part(tensor: Any) -> Tensor:
    """This rank's rows."""
    if mesh_of(tensor) is None:
        return tensor
    if len(tensor.placements) != 1 or not tensor.placements[0].is_shard(0):
        raise RuntimeError(f"Expected rows that are split as shard() splits them, but got {tensor.placements}")
    return tensor.to_local()


def local_rows(gradient: Any) -> Tensor:
    """The same, of a tensor that is only read, and may be placed in any way."""
    if (mesh := mesh_of(gradient)) is None:
        return gradient
    from torch.distributed.tensor import Shard

    return gradient.redistribute(mesh, [Shard(0)]).to_local()


def whole_of(local: Tensor, mesh: Any, shape: Sequence[int]) -> Any:
    """The reverse of `local_part`."""
    from torch.distributed.tensor import DTensor, Shard

    return DTensor.from_local(local, mesh, [Shard(0)], shape=torch.Size(shape), stride=contiguous_strides(shape))


def sharded(table: Tensor, mesh: Any) -> Tensor:
    """With the first rank's values. A table on the meta device gets random ones, and never exists as a whole."""
    from torch.distributed.tensor import Shard, distribute_tensor

    if not table.is_meta:
        shard = distribute_tensor(table.detach(), mesh, [Shard(0)]).to_local()
        return whole_of(shard.clone(), mesh, table.shape)  # a view would keep the whole table alive
    (rows, width), rank, each = table.shape, mesh.get_local_rank(), rows_a_rank(len(table), mesh)
    # Ranks often share a seed, and their rows must differ all the same.
    generator = torch.Generator(mesh.device_type).manual_seed(int(torch.randint(2**31, (), device="cpu")) + rank)
    shape = max(min(each, rows - rank * each), 0), width
    return whole_of(
        torch.randn(shape, generator=generator, dtype=table.dtype, device=mesh.device_type), mesh, table.shape
    )
