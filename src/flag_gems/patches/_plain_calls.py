"""What the adapters to other libraries ask about a call, also while Dynamo traces it."""

from typing import Any

import torch

from ..dispatch import state
from ..fused import _compile
from ..runtime.compat.tensors import PLAIN, is_subclass_like, is_transforming


def is_on(name: str) -> bool:
    return is_on_for_compile(name) if torch.compiler.is_compiling() else state.is_on(name)


def is_on_for_compile(name: str) -> bool:
    """An adapter marks it as constant, so Dynamo asks once. That keeps code for each state of "torch_compile"."""
    return state.is_on(name) and _compile.takes_our_operators()


def is_plain(tensor: Any, dtypes: tuple[torch.dtype, ...]) -> bool:
    is_dense = type(tensor) in PLAIN and tensor.layout == torch.strided and tensor.dtype in dtypes
    return is_dense and (torch.compiler.is_dynamo_compiling() or not (is_subclass_like(tensor) or _is_traced()))


def _is_traced() -> bool:
    return torch.jit.is_tracing() or is_transforming()
