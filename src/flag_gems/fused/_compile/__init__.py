"""How torch.compile gets our pass: inside `use_gems()`, and as the backend "flag_gems"."""

from pathlib import Path

import torch

from ...dispatch import counts, state
from ...runtime.compat import dynamo
from ...runtime.device import INTERPRETED
from ...runtime.imports import when_imported
from .rewriting import rewrite

NAME = "torch_compile"


def _rewrite(graph: torch.fx.Graph) -> str | None:
    return rewrite(graph) if state.can_run_kernels() else "flag_gems was off when the graph was compiled."


def _count(reason: str | None) -> None:
    counts.count((NAME, reason))


def _settings() -> tuple[bool, ...]:
    return state.can_run_kernels(), INTERPRETED


_FILES = sorted(Path(__file__).parents[1].rglob("*.py"))
_rewriting = dynamo.Rewriting(_rewrite, _FILES, _settings, lambda: state.is_on(NAME), _count)


def takes_our_operators() -> bool:
    """Whether what Dynamo is tracing goes to Inductor, inside a context. Other backends may not know them."""
    return state.is_on(NAME) and _rewriting.is_in_use() and not torch.compiler.is_exporting()


def install() -> None:
    state.adapters.add(NAME, dynamo.MODULE, _rewriting.new_switch)
    when_imported(dynamo.MODULE, lambda: _rewriting.register("flag_gems"))
