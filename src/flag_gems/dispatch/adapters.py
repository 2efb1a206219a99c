"""Changes to other libraries that last while a context is open. None makes its library be imported."""

from collections.abc import Callable
from typing import Any

from ..runtime.imports import when_imported


class Adapters:
    """The caller holds `lock` to switch."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self._wanted: frozenset[str] = frozenset()
        self._switches: dict[str, Callable[[bool], None]] = {}

    def add(self, name: str, module: str, new_switch: Callable[[], Callable[[bool], None]]) -> None:
        """The switch is made once `module` has been imported. It may be told the same thing twice."""

        def imported() -> None:
            with self._lock:
                self._switches[name] = switch = new_switch()
                switch(name in self._wanted)

        when_imported(module, imported)

    def switch(self, names: frozenset[str]) -> None:
        self._wanted = names
        for name, switch in self._switches.items():
            switch(name in names)
