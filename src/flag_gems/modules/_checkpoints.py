"""What makes a stored block pattern sound, and how a layer makes room for one."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..ops._common.checks import INDEX_DTYPES
from ._plain import rows_of_blocks

PATTERN = "crow_indices", "col_indices"
WEIGHT = "values", *PATTERN
BUFFERS = *PATTERN, "size"

_earlier_shapes: Any = WeakIdKeyDictionary()  # by the parameter


def check_weight(stored: Mapping[str, Any], shape: tuple[int, int]) -> None:
    """Raises ValueError, which names the key, unless these are the parts of a BSR matrix of `shape`."""
    for key in WEIGHT:
        if not isinstance(stored.get(key), Tensor):
            raise ValueError(f"{key} is missing or not a tensor, and {', '.join(WEIGHT)} load only together")
    (values, offsets, indices), size = (stored[key] for key in WEIGHT), stored.get("size")
    if isinstance(size, Tensor) and not size.is_meta and size.tolist() != list(shape):
        raise ValueError(f"size is {size.tolist()}, but the layer's is {list(shape)}")
    if values.dim() != 3 or 0 in values.shape[1:] or shape[0] % values.shape[1] or shape[1] % values.shape[2]:
        raise ValueError(f"values of shape {list(values.shape)} are not blocks that divide {list(shape)}")
    nnz, rows, columns = values.shape[0], shape[0] // values.shape[1], shape[1] // values.shape[2]
    for key, length in zip(PATTERN, (rows + 1, nnz), strict=True):
        if stored[key].shape != (length,) or stored[key].dtype not in INDEX_DTYPES:
            found = f"{stored[key].dtype} of shape {list(stored[key].shape)}"
            raise ValueError(f"{key} must be int32 or int64 of shape [{length}], but is {found}")
    if not (offsets.is_meta or indices.is_meta):
        _check_pattern(offsets.cpu().long(), indices.cpu().long(), columns)


def _check_pattern(offsets: Tensor, indices: Tensor, columns: int) -> None:
    nnz = len(indices)
    if offsets[0] != 0 or offsets[-1] != nnz or (offsets.diff() < 0).any():
        raise ValueError(f"crow_indices must rise from 0 to the number of blocks, {nnz}")
    if ((indices < 0) | (indices >= columns)).any():
        raise ValueError(f"col_indices must lie in [0, {columns})")
    if ((rows_of_blocks(offsets, nnz) * columns + indices).diff() <= 0).any():
        raise ValueError("col_indices must rise within each block row, without repeats")


def resize(parameter: Tensor, shape: torch.Size) -> None:
    """It stays the same object, which an optimizer may hold."""
    _watch_optimizers()
    _earlier_shapes[parameter] = (_earlier_shapes.get(parameter, set()) | {parameter.shape}) - {shape}
    dtype, parameter.grad = parameter.dtype, None
    # Only another dtype makes autograd forget the old shape while a graph is alive.
    parameter.data = parameter.new_empty(0, dtype=torch.float32 if dtype == torch.float64 else torch.float64)
    parameter.data = parameter.new_empty(shape, dtype=dtype)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_drop_outdated_state)


def _drop_outdated_state(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A fused optimizer would write past state of an earlier shape. Without state, it starts afresh."""
    for parameter, shapes in list(_earlier_shapes.items()):
        state = optimizer.state.get(parameter, {})
        if any(isinstance(item, Tensor) and item.shape in shapes for item in state.values()):
            del optimizer.state[parameter]
            if isinstance(optimizer, torch.optim.Adagrad):  # in torch 2.11, only its constructor makes state
                optimizer.state[parameter] = torch.optim.Adagrad([parameter], **optimizer.defaults).state[parameter]
