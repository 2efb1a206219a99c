"""Short ways to PyTorch's CUDA state, for the Python executor.

Has run with torch 2.11. Without Inductor's allocation, the public one serves. The others' absence raises AttributeError
at the first launch.
"""

from collections.abc import Sequence

import torch

# Inductor's way around the dispatcher, which is half the cost of an allocation.
_empty_strided_cuda = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, on: torch.device) -> torch.Tensor:
    if on.type == "cuda" and _empty_strided_cuda and on.index == current_device():  # pragma: no cover - on a GPU
        return _empty_strided_cuda(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=on)


def current_device() -> int:  # pragma: no cover - of a GPU
    return torch._C._cuda_getDevice()


def current_stream(gpu: int) -> int:  # pragma: no cover - of a GPU
    return torch._C._cuda_getCurrentRawStream(gpu)


def is_capturing(where: torch.device) -> bool:
    """Whether a CUDA graph is recording the work on that device."""
    return where.type == "cuda" and torch.cuda.is_current_stream_capturing()
