"""How torch.compile gets our pass: inside `use_gems()`, and as the backend "flag_gems"."""

from pathlib import Path

import torch

from ..dispatch import contexts
from ..runtime.compat import dynamo
from ..runtime.device import INTERPRETED
from ..runtime.imports import when_imported
from . import _rewriting


def _rewrite(graph: torch.fx.Graph) -> None:
    if contexts.can_run_kernels():
        _rewriting.rewrite(graph)


def _settings() -> tuple[bool, ...]:
    return contexts.can_run_kernels(), INTERPRETED


def install() -> None:
    rewriting = dynamo.Rewriting(_rewrite, sorted(Path(__file__).parent.glob("*.py")), _settings)
    contexts.adapters.add("torch_compile", dynamo.MODULE, rewriting.switch)
    when_imported(dynamo.MODULE, lambda: rewriting.register("flag_gems"))
