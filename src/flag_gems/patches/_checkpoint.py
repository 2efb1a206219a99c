"""Makes a checkpoint's recomputation take the operators that its forward took, whichever contexts are open by then.

PyTorch pairs the tensors that the two runs save by position, and a fused layer or a derivative of ours saves other
tensors than PyTorch's code does. Whatever does so asks `state.is_on` first, and needs nothing else.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..dispatch import state
from ..dispatch.holds import Hold, Names
from ..runtime.compat import checkpoint
from ..runtime.imports import when_imported


class _Choices:
    def __init__(self) -> None:
        self._at_saves: list[Names] = []
        self._forward: Hold | None = None  # unless it ran before we were imported

    @contextmanager
    def forward(self) -> Iterator[Callable[[], None]]:
        with state.holding(state.chosen_names()) as hold:
            self._forward = hold
            yield lambda: self._at_saves.append(hold.current)

    @contextmanager
    def recomputation(self) -> Iterator[Callable[[], None]]:
        """A reentrant one pairs no tensors. It only needs the forward's operators, since PyTorch lacks some."""
        names = state.chosen_names() | (self._forward.seen if self._forward else frozenset())
        with state.holding(names, self._at_saves) as hold:
            yield hold.count_save


def install() -> None:
    """For good: a forward outside every context may be recomputed inside one."""
    when_imported(checkpoint.MODULE, lambda: checkpoint.watch_checkpoints(_Choices))
