"""Operators that aten lacks. They need no `use_gems()`."""

from . import _compile
from ._attention import graph_attention
from ._experts import combine_tokens, dispatch_tokens, expert_linear
from ._operator import gather_dot, gather_reduce
from ._softmax import segment_softmax

_compile.install()

__all__ = [
    "combine_tokens",
    "dispatch_tokens",
    "expert_linear",
    "gather_dot",
    "gather_reduce",
    "graph_attention",
    "segment_softmax",
]
