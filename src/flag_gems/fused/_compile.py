"""How torch.compile gets our pass: inside `use_gems()`, and as the backend "flag_gems"."""

from pathlib import Path

import torch

from ..dispatch import contexts
from ..runtime.compat import dynamo
from ..runtime.device import INTERPRETED
from ..runtime.imports import when_imported
from . import _rewriting

NAME = "torch_compile"


def _rewrite(graph: torch.fx.Graph) -> None:
    if contexts.can_run_kernels():
        _rewriting.rewrite(graph)


def _settings() -> tuple[bool, ...]:
    return contexts.can_run_kernels(), INTERPRETED


def install() -> None:
    files = sorted(Path(__file__).parent.glob("*.py"))
    rewriting = dynamo.Rewriting(_rewrite, files, _settings, lambda: contexts.is_on(NAME))
    contexts.adapters.add(NAME, dynamo.MODULE, rewriting.switch)
    when_imported(dynamo.MODULE, lambda: rewriting.register("flag_gems"))
