"""Lets us watch each run of a checkpoint.

Has run with torch 2.11 to 2.14. A release that lacks one of these names raises AttributeError when it is imported.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

from .dispatcher import hide_from_compile

MODULE = "torch.utils.checkpoint"

Run = AbstractContextManager[Callable[[], None]]  # it surrounds a run, and gives what to call for each saved tensor


class Watcher(Protocol):
    def forward(self) -> Run: ...

    def recomputation(self) -> Run: ...


def watch_checkpoints(new_watcher: Callable[[], Watcher]) -> None:
    """Each checkpoint gets a watcher of its own. That of a reentrant one learns of no saved tensors."""
    module: Any = sys.modules[MODULE]
    reentrant_forward = module.CheckpointFunction.forward

    class ForwardHooks(_Watched, module._checkpoint_hook):
        def __init__(self, frame: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(frame, *args, **kwargs)
            frame.flag_gems_watcher = new_watcher()
            self.run = frame.flag_gems_watcher.forward

    class RecomputationHooks(_Watched, module._recomputation_hook):
        def __init__(self, frame: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(frame, *args, **kwargs)
            self.run = (getattr(frame(), "flag_gems_watcher", None) or new_watcher()).recomputation

    @functools.wraps(reentrant_forward)
    def forward(ctx: Any, function: Callable[..., Any], *rest: Any) -> Any:
        watcher = new_watcher()
        with watcher.forward():
            outputs = reentrant_forward(ctx, function, *rest)
        ctx.run_function = functools.partial(_recompute, watcher, function)
        return outputs

    module._checkpoint_hook, module._recomputation_hook = ForwardHooks, RecomputationHooks
    module.CheckpointFunction.forward = staticmethod(forward)


class _Watched:
    """For saved-tensor hooks that are in force for just one run."""

    run: Callable[[], Run]

    def __enter__(self: Any) -> None:
        self._stack, pack = ExitStack(), self.pack_hook
        on_save = self._stack.enter_context(self.run())
        self.pack_hook = functools.partial(_pack, on_save, pack)
        super().__enter__()  # type: ignore[misc]

    def __exit__(self: Any, *exception: object) -> None:
        with self._stack:
            super().__exit__(*exception)  # type: ignore[misc]


def _pack(on_save: Callable[[], None], pack: Callable[[Any], Any], tensor: Any) -> Any:
    on_save()
    return pack(tensor)


def _recompute(watcher: Watcher, function: Callable[..., Any], *args: Any) -> Any:
    with watcher.recomputation():
        return function(*args)


for _function in _pack, _Watched.__enter__, _Watched.__exit__:
    hide_from_compile(_function)
