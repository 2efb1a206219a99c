"""Writes the operators' log lines to a file, for `record=True`."""

import logging
import os
from collections import Counter
from pathlib import Path

DEFAULT_PATH = "~/.flaggems/oplist.log"

_logger = logging.getLogger("flag_gems")
_handlers: dict[Path, logging.FileHandler] = {}
_users: Counter[Path] = Counter()
_settings_before = (logging.NOTSET, True)


class Recording:
    """Starts its file afresh once, and appends when it is used again. The caller serialises start and stop."""

    def __init__(self, path: str | os.PathLike[str] | None, once: bool) -> None:
        self._path = Path(path or DEFAULT_PATH).expanduser().absolute()
        self._once = once
        self._sites: set[tuple[str, int]] = set()
        self._mode = "w"

    def start(self) -> None:
        global _settings_before
        if self._path not in _handlers:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            handler = logging.FileHandler(self._path, self._mode, encoding="utf-8")
            handler.setFormatter(logging.Formatter("[%(levelname)s] %(name)s.%(funcName)s: %(message)s"))
            if self._once:
                handler.addFilter(self._is_new_site)
            if not _handlers:
                _settings_before = _logger.level, _logger.propagate
                # Handlers that got no DEBUG lines before should get none now.
                _logger.propagate &= _logger.isEnabledFor(logging.DEBUG)
                _logger.setLevel(logging.DEBUG)
            _handlers[self._path] = handler
            _logger.addHandler(handler)
        self._mode = "a"
        _users[self._path] += 1

    def stop(self) -> None:
        _users[self._path] -= 1
        if not _users[self._path]:
            del _users[self._path]
            handler = _handlers.pop(self._path)
            _logger.removeHandler(handler)
            handler.close()
        if not _handlers:
            _logger.setLevel(_settings_before[0])
            _logger.propagate = _settings_before[1]

    def _is_new_site(self, record: logging.LogRecord) -> bool:
        site = record.pathname, record.lineno
        is_new = site not in self._sites
        self._sites.add(site)
        return is_new
