"""A linear layer that stores, and trains, only some blocks of its weight."""

import gc
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.compat import cuda
from . import _ranks
from ._checkpoints import BUFFERS, PATTERN, check_weight, resize
from ._indices import guarded, unguarded
from ._operator import block_sparse_linear
from ._plain import by_blocks, densified
from ._weight import DenseWeight


class BlockSparseLinear(nn.Module):
    """`nn.Linear` with a block-sparse weight. A new one stores every block: prune with `from_dense`, or load one.

    Attributes:
        values: the parameter, of [stored blocks, block height, block width].
        crow_indices, col_indices: buffers that say where the blocks lie, as in `torch.sparse_bsr_tensor`.
        size: a buffer that holds [out_features, in_features].
    """

    bias: nn.Parameter | None
    crow_indices: Tensor
    col_indices: Tensor
    size: Tensor
    _is_captured = False  # by a CUDA graph
    _is_sharded = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        blocksize: int | Sequence[int],
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        height, width = _sides(blocksize, (out_features, in_features))
        nnz = out_features // height * (in_features // width)
        self.values = nn.Parameter(torch.empty(nnz, height, width, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(self.values.new_empty(out_features)) if bias else None)
        for name, length in ("crow_indices", out_features // height + 1), ("col_indices", nnz), ("size", 2):
            self.register_buffer(name, guarded(torch.empty(length, dtype=torch.int64, device=device)))
        self.reset_parameters()
        _ranks.follow(self)

    @property
    def blocksize(self) -> tuple[int, int]:
        return self.values.shape[1], self.values.shape[2]

    @property
    def weight(self) -> Tensor:
        """The dense weight, to read. It is differentiable, and is built only if its elements are needed."""
        if torch.compiler.is_compiling():
            return self._densified(self.values)
        like = torch.empty((), dtype=self.values.dtype, device=self.values.device)
        like = like.expand(self.out_features, self.in_features).requires_grad_(self.values.requires_grad)
        return DenseWeight(like, lambda: self._densified(self.values), self._linear)

    def reset_parameters(self) -> None:
        """Draws values as `nn.Linear` does. A pruned layer keeps its pattern."""
        bound = 1 / math.sqrt(self.in_features) if self.in_features else 0
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)
        self.size.copy_(torch.tensor([self.out_features, self.in_features], device="cpu"))
        rows, columns = len(self.crow_indices) - 1, self.in_features // self.blocksize[1]
        if len(self.col_indices) == rows * columns:  # `to_empty` leaves the buffers unwritten too
            self.crow_indices.copy_(torch.arange(rows + 1, device="cpu") * columns)
            self.col_indices.copy_(torch.arange(columns, device="cpu").repeat(rows))

    def forward(self, input: Tensor) -> Tensor:
        return self._linear(input, self.bias)

    @classmethod
    def from_dense(
        cls, linear: nn.Linear, blocksize: int | Sequence[int], sparsity: float | None = None
    ) -> "BlockSparseLinear":
        """A copy of `linear` with the blocks that aren't all zero, or without the share `sparsity` of least norm."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"from_dense() takes an nn.Linear, but got {type(linear).__name__}")
        if sparsity is not None and not 0 <= sparsity <= 1:
            raise ValueError(f"sparsity must lie between 0 and 1, but is {sparsity}")
        current, bias = _current_parameters(linear)
        weight = current.detach().to_dense()
        layer = cls(weight.shape[1], weight.shape[0], blocksize, bias=False, device="meta")
        blocks = by_blocks(weight, *layer.blocksize)
        kept = blocks.ne(0).any(dim=(2, 3)) if sparsity is None else _largest(blocks, sparsity)
        layer.values = nn.Parameter(blocks[kept].contiguous(), current.requires_grad)
        layer.bias = _copy_of(bias)
        layer.crow_indices = nn.functional.pad(kept.sum(1).cumsum(0), (1, 0))
        layer.col_indices = kept.nonzero()[:, 1].clone(memory_format=torch.contiguous_format)
        layer.size = torch.tensor(weight.shape, device=weight.device)
        return layer.train(linear.training)

    def to_dense(self) -> nn.Linear:
        """A copy, with zeros for the blocks that aren't stored."""
        weight = self._densified(self.values.detach())
        linear = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        linear.weight = nn.Parameter(weight.contiguous(), self.values.requires_grad)
        linear.register_parameter("bias", _copy_of(self.bias))
        return linear.train(self.training)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, blocksize={self.blocksize}, "
            f"blocks={len(self.values)}, bias={self.bias is not None}"
        )

    def _linear(self, input: Any, bias: Tensor | None = None) -> Tensor:
        if isinstance(input, Tensor) and not torch.compiler.is_compiling():
            if input.is_nested and input.layout == torch.strided:  # as `nn.TransformerEncoder` makes of a padded batch
                rows = self._linear(torch.cat(parts := input.unbind()), bias)
                return torch.nested.as_nested_tensor(list(rows.split([len(part) for part in parts])))
            if cuda.is_capturing(input.device):
                self._is_captured = True
        return block_sparse_linear(input, self.values, bias, *self._pattern(), self.in_features, self.out_features)

    def _pattern(self) -> tuple[Tensor, Tensor]:
        return unguarded(self.crow_indices), unguarded(self.col_indices)

    def _densified(self, values: Tensor) -> Tensor:
        return densified(values, *self._pattern(), (self.out_features, self.in_features))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "values" and _ranks.is_sharded(value) and not self._is_sharded:
            _ranks.agree_on_shards(self, value)
            self._is_sharded = True
        super().__setattr__(name, guarded(value) if name in BUFFERS else value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_is_captured": False})
        self._guard_buffers()
        _ranks.follow(self)

    def _apply(self, *args: Any, **kwargs: Any) -> "BlockSparseLinear":
        super()._apply(*args, **kwargs)
        self._guard_buffers()
        return self

    def _guard_buffers(self) -> None:
        for name in BUFFERS:
            setattr(self, name, getattr(self, name))

    def _why_not(self, values: Tensor) -> str | None:
        """What keeps the layer from taking these values with their pattern."""
        if self._is_sharded:
            fits = _ranks.is_sharded(values) and values.shape == self.values.shape
            return None if fits else "the layer is sharded. Load the checkpoint before calling fully_shard"
        if values.shape == self.values.shape:
            return None
        if self._is_captured:
            return "a CUDA graph reads the layer's memory. Load into `copy.deepcopy(model)`, and capture that"
        if _ranks.has_wrapper(self):
            gc.collect()  # a wrapper that was deleted may be waiting for this
        if _ranks.has_wrapper(self):
            return "a DistributedDataParallel holds the layer. Delete that wrapper, load, and wrap the model again"
        return None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes on the checkpoint's pattern, or changes nothing if it cannot."""
        stored = {key: state_dict[prefix + key] for key in ("values", *BUFFERS) if prefix + key in state_dict}
        if not stored.keys().isdisjoint(PATTERN):
            try:
                check_weight(stored, (self.out_features, self.in_features))
            except ValueError as fault:
                return rest[-1].append(f"broken block pattern: {prefix}{fault}")
            if reason := self._why_not(stored["values"]):
                found = f"{prefix}values of shape {list(stored['values'].shape)}"
                return rest[-1].append(f"cannot load {found} in place of {list(self.values.shape)}: {reason}.")
            if self.values.shape != stored["values"].shape:
                resize(self.values, stored["values"].shape)
            for key in PATTERN:
                state_dict[prefix + key] = stored[key].long()
                if getattr(self, key).shape != stored[key].shape:
                    setattr(self, key, getattr(self, key).new_empty(stored[key].shape))
        return super()._load_from_state_dict(state_dict, prefix, *rest)


def _sides(blocksize: int | Sequence[int], shape: tuple[int, int]) -> tuple[int, ...]:
    sides = tuple(map(operator.index, blocksize if isinstance(blocksize, Sequence) else (blocksize, blocksize)))
    if len(sides) != 2 or min(sides) < 1:
        raise ValueError(f"blocksize must be a positive integer or two of them, but is {blocksize}")
    if shape[0] % sides[0] or shape[1] % sides[1]:
        raise ValueError(f"blocksize {sides} must divide (out_features, in_features), which is {shape}")
    return sides


def _current_parameters(linear: nn.Linear) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias that a call would use now. They require a gradient if what they come from does.

    `torch.nn.utils.prune` and its kin compute them in a hook, and leave the last call's on the layer. So a shallow
    copy is called, which has no other hooks.
    """
    with torch.inference_mode(False), torch.enable_grad():
        if stale := [item for name in ("weight", "bias") if isinstance(item := vars(linear).get(name), Tensor)]:
            state, linear = vars(linear), object.__new__(type(linear))
            vars(linear).update(state, training=False, _forward_hooks={}, forward=lambda x: x)
            linear(stale[0].new_empty(0, linear.in_features))
        return linear.weight, linear.bias


def _largest(blocks: Tensor, sparsity: float) -> Tensor:
    """Of equal norms, the earlier is kept."""
    norms = torch.linalg.vector_norm(blocks, dim=(2, 3), dtype=torch.promote_types(blocks.dtype, torch.float32))
    ranks = norms.flatten().argsort(descending=True, stable=True).argsort()
    return ranks.view(norms.shape) < norms.numel() - round(sparsity * norms.numel())


def _copy_of(bias: Tensor | None) -> nn.Parameter | None:
    return None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)
