"""How torch.compile gets our pass: inside `use_gems()`, and as the backend "flag_gems"."""

from pathlib import Path

import torch

from ...dispatch import state
from ...runtime.compat import dynamo
from ...runtime.device import INTERPRETED
from ...runtime.imports import when_imported
from .rewriting import rewrite

NAME = "torch_compile"


def _rewrite(graph: torch.fx.Graph) -> None:
    if state.can_run_kernels():
        rewrite(graph)


def _settings() -> tuple[bool, ...]:
    return state.can_run_kernels(), INTERPRETED


def install() -> None:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    rewriting = dynamo.Rewriting(_rewrite, files, _settings, lambda: state.is_on(NAME))
    state.adapters.add(NAME, dynamo.MODULE, rewriting.switch)
    when_imported(dynamo.MODULE, lambda: rewriting.register("flag_gems"))
