"""Adagrad and SparseAdam coalesce a gradient, and then build tensors on its indices that have lost that mark.

Has run with torch 2.11 to 2.14. On a release that builds them in another way, `sparse_add` sorts those indices again.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .dispatcher import hide_from_compile


def keep_coalesced(is_wanted: Callable[[], bool]) -> None:
    adagrad, functional = (importlib.import_module(f"torch.optim.{name}") for name in ("adagrad", "_functional"))
    for module, name, wrapper in (adagrad, "_make_sparse", _in_adagrad), (functional, "sparse_adam", _in_sparse_adam):
        if original := getattr(module, name, None):
            setattr(module, name, functools.wraps(original)(functools.partial(wrapper, original, is_wanted)))


def _in_adagrad(original: Any, is_wanted: Callable[[], bool], grad: Tensor, *rest: Any) -> Tensor:
    made = original(grad, *rest)
    return made._coalesced_(True) if is_wanted() and not made.requires_grad and grad.is_coalesced() else made


def _in_sparse_adam(original: Any, is_wanted: Callable[[], bool], *lists: Any, **options: Any) -> None:
    if not (len(lists) > 1 and is_wanted()):
        return original(*lists, **options)
    for parameter, grad, *state in zip(*lists, strict=True):  # one at a time, as it holds one coalesced copy
        own = (-grad if options.get("maximize") else grad).coalesce().detach()
        own.new = functools.partial(_new_coalesced, grad)  # by which it builds them
        original(*[[item] for item in (parameter, own, *state)], **options | {"maximize": False})


def _new_coalesced(like: Tensor, *parts: Any) -> Tensor:
    return like.new(*parts)._coalesced_(True)


hide_from_compile(_in_adagrad)
hide_from_compile(_in_sparse_adam)
