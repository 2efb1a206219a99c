"""Names a case for a reviewer, after the parameters of the function that makes it."""

import inspect


def label_of(make_case, spec):
    """As in "1000 rows, width 64, skewed". A plural follows its number, and text stands alone."""
    named = inspect.signature(make_case).bind(None, *spec).arguments
    return ", ".join(_phrase(name.replace("_", " "), value) for name, value in list(named.items())[1:])


def _phrase(name, value):
    if isinstance(value, bool):
        return name if value else f"not {name}"
    if isinstance(value, str):
        return value
    if name.startswith("percent "):
        return f"{value}%{name.removeprefix('percent')}"
    if isinstance(value, tuple | list):
        value = "x".join(map(str, value))
    return f"{value} {name}" if name.endswith("s") else f"{name} {value}"
