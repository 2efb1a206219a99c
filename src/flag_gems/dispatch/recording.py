"""Writes the operators' log lines to files, for `record=True`, however the application has set up logging."""

import functools
import logging
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from ..registry import REGISTRY

DEFAULT_PATH = "~/.flaggems/oplist.log"

_MODULES = {*[row.function.__module__ for row in REGISTRY if row.function], "flag_gems.fused", "flag_gems.modules"}
_LOGGERS = set(map(logging.getLogger, _MODULES))
_handlers: dict[Path, logging.FileHandler] = {}


class Recording:
    """Starts its file afresh once, and appends when it is used again."""

    def __init__(self, path: str | os.PathLike[str] | None, once: bool) -> None:
        self.path = Path(path or DEFAULT_PATH).expanduser().absolute()
        self.has_begun = False
        self._once = once
        self._sites: set[tuple[str, int]] = set()

    def new_handler(self) -> logging.FileHandler:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self.has_begun:
            self.path.write_text("")
        # Configuring `logging` closes every handler, and only one that appends opens again.
        handler = logging.FileHandler(self.path, "a", encoding="utf-8")
        handler.setFormatter(logging.Formatter("[%(levelname)s] %(name)s.%(funcName)s: %(message)s"))
        if self._once:
            handler.addFilter(self._is_new_site)
        return handler

    def _is_new_site(self, record: logging.LogRecord) -> bool:
        site = record.pathname, record.lineno
        is_new = site not in self._sites
        self._sites.add(site)
        return is_new


def record_to(recordings: Iterable[Recording]) -> None:
    """Stops all others. Of several with one path, the first decides. The caller serialises this."""
    paths = set()
    for recording in recordings:
        if recording.path not in _handlers:
            _handlers[recording.path] = recording.new_handler()
        recording.has_begun = True
        paths.add(recording.path)
    if not _handlers:
        return
    for logger in _LOGGERS:  # a handler on a logger would depend on levels, `disabled` and `logging.disable`
        if paths:
            vars(logger)["debug"] = functools.partial(_record_and_log, logger)
        else:
            vars(logger).pop("debug", None)
    for path in _handlers.keys() - paths:
        _handlers.pop(path).close()


def _record_and_log(logger: logging.Logger, message: str, *args: object) -> None:
    caller = sys._getframe(1)
    place, function = (caller.f_code.co_filename, caller.f_lineno), caller.f_code.co_name
    record = logging.LogRecord(logger.name, logging.DEBUG, *place, message, args, None, function)
    for handler in list(_handlers.values()):
        handler.handle(record)
    if logger.isEnabledFor(logging.DEBUG):
        logger.handle(record)
