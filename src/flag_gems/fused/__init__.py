"""Operators that aten lacks. They need no `use_gems()`."""

from . import _compile
from ._operator import gather_reduce

_compile.install()

__all__ = ["gather_reduce"]
