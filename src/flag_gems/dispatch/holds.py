"""A thread's own choice of operators, for the length of a call by name or of one run of a checkpoint."""

import threading
from collections.abc import Sequence

Names = frozenset[str]


class Hold:
    """It stands for the thread's innermost context, but counts nothing, and other threads' contexts have no say in it.

    Args:
        number: its place among the thread's contexts and holds.
        replayed: for a recomputation, what was on as the forward saved each tensor. Nothing overrides that.
    """

    def __init__(self, number: int, names: Names, replayed: Sequence[Names] = ()) -> None:
        self.number, self.thread, self.names, self.replayed = number, threading.get_ident(), names, replayed
        self.current = self.seen = names  # with the contexts that are opened inside it: now, and at any time
        self._saves = 0

    def note(self, current: Names) -> None:
        self.current, self.seen = current, self.seen | current

    def count_save(self) -> None:
        self._saves += 1

    def chosen(self, has_saved: bool) -> Names:
        """For the call that saves the next tensor, or with `has_saved`, for the one that saved the last."""
        if not self.replayed:
            return self.current
        return self.replayed[max(0, min(self._saves - has_saved, len(self.replayed) - 1))]
