"""Sends PyTorch Geometric's layers to the fused operators. messages.py takes sums, and the rest whole layers."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from ...runtime.fallback import warn_of_slow_path
from .._plain_calls import is_on_for_compile
from .._redirection import Redirection, can_redirect
from . import adjacency, attention, relations, self_loops
from .messages import Selections
from .reasons import NAME

RELEASES = ("2.6.", "2.7.", "2.8.")


class _Adapter:
    def __init__(self) -> None:
        self.whole = _redirections(sys.modules[NAME])
        self.selections = Selections(sys.modules[NAME], {redirection.function for redirection in self.whole})

    def switch(self, on: bool) -> None:
        self.selections.switch(on)
        for redirection in self.whole:
            redirection.switch(on)


def _redirections(library: Any) -> list[Redirection]:
    """What somebody else has wrapped is left alone."""

    def owners(names: Any) -> list[Any]:
        return [owner for name in names if can_redirect((owner := getattr(library.nn.conv, name)).forward)]

    torch.compiler.assume_constant_result(is_on_for_compile)
    found = list(map(attention.redirected, owners(attention.FORMULAS)))
    found += [relations.redirected(owner, library) for owner in owners(relations.LAYERS)]
    functions: dict[Any, Any] = {library.utils.spmm: adjacency.redirected}
    functions |= {getattr(library.utils, name): self_loops.redirected for name in self_loops.FUNCTIONS}
    if not library.typing.WITH_TORCH_SCATTER:  # which has other gradients
        functions[library.edge_index._scatter_spmm] = adjacency.redirected_for_edge_index
    return found + [redirected(function) for function, redirected in functions.items() if can_redirect(function)]


def is_known(release: str) -> bool:
    return release.startswith(RELEASES)


@functools.cache
def _adapter() -> _Adapter | None:
    library = sys.modules[NAME]
    is_usable = is_known(library.__version__) and can_redirect(library.nn.MessagePassing._index_select_safe)
    return _Adapter() if is_usable else None


def new_switch() -> Callable[[bool], None]:
    adapter = _adapter()
    return adapter.switch if adapter else _warn


def _warn(on: bool) -> None:
    if on:
        warn_of_slow_path("PyTorch Geometric", sys.modules[NAME].__version__, "its layers are not fused")
