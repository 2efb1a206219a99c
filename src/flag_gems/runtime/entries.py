"""Kernels of ours in PyTorch's dispatcher. They are Python's until executor.cpp is built, and its own from then on."""

import ctypes
import inspect
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from . import cpp_executor
from .compat import dispatcher
from .cpp_executor import lock

OFF, ON, IN_PYTHON = range(3)  # an entry's calls pass beneath, run without Python where they can, or run in Python


@dataclass(frozen=True, eq=False)
class Entry:
    overload: Any
    key: str
    # Takes the key set and the arguments. NotImplemented passes the call to the kernel beneath; None is a fallthrough.
    kernel: Callable[..., Any] | None
    on: ctypes.c_int64 = field(default_factory=lambda: ctypes.c_int64(ON))  # one of the three settings above
    planned: cpp_executor.Planned | None = None
    layouts: tuple[torch.layout, ...] = ()  # if given, a call passes beneath unless a tensor has one of these
    has_derivative: bool = False  # `kernel` gets every call that autograd tracks; without a plan, it needs no other

    def concerns(self, arguments: Sequence[Any]) -> bool:
        return not self.layouts or any(getattr(item, "layout", None) in self.layouts for item in arguments)


class _Registration(NamedTuple):
    library: torch.library.Library
    origin: str  # as the dispatcher describes our kernel


class Entries:
    """Any thread may call an operator meanwhile. The caller holds `lock` around `attach` and `detach_all`.

    Either may be interrupted anywhere, and then called again. `on_idle_call` hears of each call that one of Python's
    entries passes on because it is off.
    """

    def __init__(self, on_idle_call: Callable[[Entry], None]) -> None:
        self._on_idle_call = on_idle_call
        self._wanted: dict[Entry, None] = {}  # until executor.cpp takes over
        self._own: list[Entry] = []
        self.executor: cpp_executor.Executor | None = None
        self._in_python: dict[Entry, _Registration] = {}
        self._retired: list[Any] = []  # kernels that a thread may have been inside when they were removed
        self._running: Any = None  # likewise, the latest that removed itself

    def are_in_cpp(self) -> bool:
        """Moves them to executor.cpp if it has become ready. The first call starts its build."""
        if self.executor is None and cpp_executor.may_load():
            with lock:
                self.executor = self.executor or self._take_over(cpp_executor.load())
        return self.executor is not None

    def attach(self, entries: Sequence[Entry]) -> None:
        """An operator's entries come together, in a safe order of registration. Attached ones are skipped."""
        if self.are_in_cpp() and self.executor:
            self.executor.attach(entries)
        else:
            self._wanted |= dict.fromkeys(entries)
            self._attach_in_python([item for item in entries if item not in self._in_python])

    def attach_in_cpp(self, entry: Entry) -> None:
        """Once executor.cpp is built. Until then, the operator's own kernel has to do the same."""
        self._own.append(entry)
        if self.executor:
            self.executor.attach([entry])

    def detach_all(self) -> None:
        """For Python's entries, which slow every call down. No other thread may be inside the dispatcher."""
        self._wanted = {}
        self._detach_in_python()

    def survives_removal(self, entry: Entry) -> bool:
        """For the entry's kernel to ask. It is kept alive, which will do unless the call is inside a second one."""
        kernels = [frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code is self._code]
        if len(kernels) == 1 and dispatcher.is_only_thread():
            self._running = dispatcher.current_kernel(entry.overload, entry.key)
            return True
        return False

    def _take_over(self, executor: cpp_executor.Executor | None) -> cpp_executor.Executor | None:
        if executor is None:
            return None
        executor.attach(self._own)
        executor.prepare(entries := list(self._wanted))
        self._retired += [dispatcher.current_kernel(entry.overload, entry.key) for entry in self._in_python]
        self._detach_in_python()
        executor.attach(entries)
        return executor

    def _attach_in_python(self, entries: Sequence[Entry]) -> None:
        # All are read first, because a composite's backend kernel also changes its autograd entry.
        kernels = [self._kernel_of(entry) if entry.kernel else torch.library.fallthrough_kernel for entry in entries]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for entry, kernel in zip(entries, kernels, strict=True):
                library = torch.library.Library("aten", "IMPL")
                library.impl(entry.overload, kernel, entry.key, with_keyset=True, allow_override=True)
                self._in_python[entry] = _Registration(library, dispatcher.origin_of(entry.overload, entry.key))

    def _detach_in_python(self) -> None:
        """An entry stays if a later override lies above it, which may pass calls to it. So do earlier ones."""
        kept = set()
        for entry, (_, origin) in reversed(list(self._in_python.items())):
            if entry.overload in kept or dispatcher.origin_of(entry.overload, entry.key) != origin:
                kept.add(entry.overload)
            else:
                dispatcher.unregister(self._in_python.pop(entry).library, entry.overload)

    def _kernel_of(self, entry: Any) -> Callable[..., Any]:
        beneath = dispatcher.current_kernel(entry.overload, entry.key)

        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            is_ours = entry.on.value and not self.executor  # whose entry, above this one, has had its turn
            if not (self.are_in_cpp() or is_ours):
                self._on_idle_call(entry)
            result = entry.kernel(keyset, *args, **kwargs) if is_ours and entry.concerns(args) else NotImplemented
            if result is not NotImplemented:
                return result
            if beneath is None:
                name = entry.overload.name()
                raise NotImplementedError(f"Could not run '{name}' with arguments from the '{entry.key}' backend.")
            try:
                return beneath.call_boxed(keyset, *args, **kwargs)
            except RuntimeError as error:
                if not dispatcher.was_removed(error):
                    raise
            return self._renew(entry).call_boxed(keyset, *args, **kwargs)

        dispatcher.hide_from_compile(kernel)
        self._code = kernel.__code__
        return kernel

    def _renew(self, entry: Entry) -> Any:
        """The override beneath this entry is gone, and Python sees only the topmost kernel. Returns the one beneath."""
        with lock:
            self._retired.append(dispatcher.current_kernel(entry.overload, entry.key))
            if registration := self._in_python.pop(entry, None):
                dispatcher.unregister(registration.library, entry.overload)
            dispatcher.renew_router(entry.overload, entry.key)
            beneath = dispatcher.current_kernel(entry.overload, entry.key)
            if entry in self._wanted and not self.executor:
                self._attach_in_python([entry])
            return beneath
