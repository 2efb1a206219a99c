"""Python's side of executor.cpp: it makes entries, and answers their calls for a plan or for a Python kernel."""

import ctypes
import functools
import logging
import os
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import build
from .arguments import describe
from .compat import dispatcher, driver
from .encoding import LEFT_TO_PYTHON, encode
from .lowering import trace
from .toolchain import has_loaded_a_kernel, loaded

lock = threading.RLock()  # for every change to the dispatcher

_ADDRESS = ctypes.c_void_p
# In the order of c10::Layout.
LAYOUTS = torch.strided, torch.sparse_coo, torch.sparse_csr, None, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc


class Planned(NamedTuple):
    """Lets an entry do without its Python kernel, which must do no more than call `function` and count."""

    function: Callable[..., Any]  # takes the overload's arguments, and only passes them to planners
    logger: logging.Logger  # while its level lets DEBUG through, Python runs the calls
    counter_of: Callable[[Exception | None], ctypes.c_int64 | None]  # what counts the calls with this refusal
    counts_refusals: ctypes.c_int64  # while this is 0, Python sees each refusal that has a counter


LIBRARY = dispatcher.lasting_library("flag_gems")
LIBRARY.define("call_back(int entry, int keyset, Any[] arguments, int[]? inputs) -> Tensor[]")


class Executor:
    """The caller holds `lock` to attach entries, which then stay for good."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.find_operator.restype = library.new_entry.restype = _ADDRESS
        library.new_entry.argtypes = (_ADDRESS, ctypes.c_int, _ADDRESS, _ADDRESS, ctypes.py_object, *[ctypes.c_int] * 3)
        self._entries: list[Any] = []  # by their number
        self._counters: dict[int, ctypes.c_int64] = {}  # by their address
        self._handle_of = functools.cache(self._find_operator)
        self._entry_of = functools.cache(self._new_entry)
        LIBRARY.impl("call_back", self._call_back, "CPU", allow_override=True)
        dispatcher.hide_from_compile(Executor._call_back)
        library.keep_call_back()
        # Entries point into this object, and a thread may be inside one as Python ends.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def attach(self, entries: Sequence[Any]) -> None:
        self._library.attach(self.prepare(entries), len(entries))

    def prepare(self, entries: Sequence[Any]) -> Any:
        return (_ADDRESS * len(entries))(*map(self._entry_of, entries))

    def _find_operator(self, overload: Any) -> int:
        return self._library.find_operator(*map(str.encode, dispatcher.names_of(overload)))

    def _new_entry(self, entry: Any) -> int:
        on, planned = entry.kernel and ctypes.addressof(entry.on), entry.planned
        details = (ctypes.addressof(planned.counts_refusals), planned.logger) if planned else (None, None)
        arguments = self._handle_of(entry.overload), dispatcher.key_number(entry.key), on, *details
        self._entries.append(entry)
        layouts = sum(1 << LAYOUTS.index(layout) for layout in entry.layouts)
        return self._library.new_entry(*arguments, len(self._entries) - 1, layouts, entry.has_derivative)

    def _call_back(self, number: int, keyset: int, arguments: list[Any], inputs: list[int] | None) -> Sequence[Tensor]:
        """With `inputs`, the words of a plan. Otherwise the Python kernel's results, or none to pass the call on.

        A call without arguments says that the kernel beneath the entry is gone.
        """
        entry = self._entries[number]
        if not arguments:
            with lock:
                self._library.detach(_ADDRESS(self._entry_of(entry)))
                dispatcher.renew_router(entry.overload, entry.key)
                self.attach([entry])
            return ()
        if inputs is not None:
            return [torch.frombuffer(array("q", self._plan_for(entry, arguments, inputs)), dtype=torch.int64)]
        args, kwargs = dispatcher.split_keywords(entry.overload, arguments)
        result = entry.kernel(dispatcher.keyset_of(keyset), *args, **kwargs)
        return () if result is NotImplemented else result if isinstance(result, tuple) else (result,)

    def _plan_for(self, entry: Any, arguments: list[Any], inputs: list[int]) -> list[int]:
        def planner(*stand_ins: Any) -> Any:
            args, kwargs = dispatcher.split_keywords(entry.overload, stand_ins)
            return entry.planned.function(*args, **kwargs)

        functions = driver.functions() if driver.AVAILABLE else None
        if functions is None or (call := describe(arguments)).inputs != inputs:
            return LEFT_TO_PYTHON
        self._library.set_driver(functions)
        plan = trace(planner, dispatcher.parameter_names(entry.overload), call)
        plan, kernels = loaded(plan, lambda plan: driver.kernels_of(plan) if plan.launches else [])
        address = 0
        if (counter := entry.planned.counter_of(plan.refusal)) is not None:
            self._counters[address := ctypes.addressof(counter)] = counter
        return encode(plan, kernels, len(inputs), address, self._handle_of)


def is_wanted() -> bool:
    choice = os.environ.get("FLAG_GEMS_EXECUTOR", "").strip().lower()
    if choice not in ("", "python"):
        raise ValueError(f"FLAG_GEMS_EXECUTOR must be 'python' or unset, but is {choice!r}")
    return not choice


_build = build.Build()
_build.is_running = is_wanted()


def may_load() -> bool:
    if _build.failure and has_loaded_a_kernel():  # until then the cause may stop kernels too, and their warning says it
        _build.warn()
    return _build.is_running or _build.library is not None


def warn_of_failure() -> None:
    _build.warn()


def load(patience: float = 0) -> Executor | None:
    """None if the build has failed, or has not ended within `patience` seconds. The caller serialises this."""
    deadline = time.monotonic() + patience
    _build.poll()
    while _build.is_running and time.monotonic() < deadline:
        time.sleep(build.POLL_SECONDS)
        _build.poll()
    return _executor(_build.library) if _build.library else None


@functools.cache
def _executor(library: ctypes.CDLL) -> Executor:
    return Executor(library)


def forget_plans() -> int:
    """Returns how many there were."""
    return _build.library.forget_plans() if _build.library else 0
