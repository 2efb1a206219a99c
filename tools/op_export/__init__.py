"""Turns one operator into a pull request for upstream FlagGems."""


class ExportError(Exception):
    """The message says why the operator cannot be exported."""
