"""Where our work ends and PyTorch's begins. An operator hands a call over before it writes anything."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .compat.tensors import is_subclass_like

REJECTED = "arguments that our checks reject"


class UnsupportedError(NotImplementedError):
    """The native kernel must run this call. The message is the reason that reports show."""


class ToleratedError(UnsupportedError):
    """It is counted, but `strict` lets it pass: strict programs that make this call predate our entry for it."""


class tolerated(contextlib.AbstractContextManager[None]):  # noqa: N801
    """A class, since a generator's frame and the exception would keep each other, and the call's tensors, alive."""

    def __exit__(self, _: Any, reason: BaseException | None, __: Any) -> None:
        if isinstance(reason, UnsupportedError):
            raise ToleratedError(*reason.args) from None


class DecomposeError(NotImplementedError):
    """PyTorch must split this composite call into its parts, which reach our kernels on their own."""

    def __str__(self) -> str:
        return "this kernel takes only plain tensors, through which no derivative is being recorded"


def decompose_if_subclass_like(*tensors: Any) -> None:
    if any(map(is_subclass_like, tensors)):
        raise DecomposeError


def note_rejection(error: Exception) -> Exception:
    """A check raised this. What native accepts depends on the device and the release, so it gets the last word."""
    vars(error).setdefault("is_rejection", True)
    return error


def is_rejection(error: Exception) -> bool:
    return getattr(error, "is_rejection", False)


@contextlib.contextmanager
def errors_are_final() -> Iterator[None]:
    """For checks of calls that would make native lose data, read out of bounds or stop at a device-side assert."""
    try:
        yield
    except Exception as error:
        vars(error)["is_rejection"] = False
        raise


def reason_of(refusal: Exception) -> str:
    return REJECTED if is_rejection(refusal) else str(refusal)
