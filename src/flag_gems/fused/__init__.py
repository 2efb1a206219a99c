"""Operators that aten lacks. They need no `use_gems()`."""

from ._operator import gather_reduce

__all__ = ["gather_reduce"]
