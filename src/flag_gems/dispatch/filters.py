"""Turns `include` and `exclude`, as lists or as YAML files, into the names to enable."""

import difflib
import functools
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

from ..registry import ALL_NAMES, OWN_NAMES, REGISTRY
from .yaml_files import read_yaml

Filter = str | os.PathLike[str] | Iterable[str] | None

KNOWN = frozenset(ALL_NAMES)
MOST_NAMES_IN_A_WARNING = 10
MOST_NAMES_COMPARED = 1000  # with the known ones, which is slow


def select(include: Filter, exclude: Filter) -> frozenset[str]:
    """A non-empty `include` wins over `exclude`."""
    if included := read_filter(include, "include"):  # an operator of our own brings the adapters that lead to it
        return (KNOWN & included) | OWN_NAMES | _following(included & OWN_NAMES)
    excluded = read_filter(exclude, "exclude")
    return KNOWN - excluded - _following(excluded)


@functools.lru_cache
def _following(names: frozenset[str]) -> frozenset[str]:
    return frozenset(row.name for row in REGISTRY if names.intersection(row.follows))


def read_filter(given: Filter, kind: str) -> frozenset[str]:
    if given is None:
        return frozenset()
    if given == "default":
        return frozenset(KNOWN if kind == "include" else ())
    if isinstance(given, str | os.PathLike):
        names = _read_file(Path(given).expanduser(), kind)
    elif isinstance(given, Iterable):
        names = list(given)
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"{kind} must hold operator names as strings, but got {names!r}")
    else:
        hint = " As a decorator, write @use_gems() with parentheses." if callable(given) else ""
        raise TypeError(f"{kind} must be a list of names or the path of a YAML file, but got {given!r}.{hint}")
    _warn_of_unknown(names, kind)
    return frozenset(names)


def _read_file(path: Path, kind: str) -> list[str]:
    try:
        content, tree = read_yaml(path)
    except OSError as error:
        hint = f" (to name one operator, pass [{str(path)!r}])" if str(path) in KNOWN else ""
        raise type(error)(f"Cannot read the operator list {path}: {error.strerror}{hint}") from None
    except ValueError as error:
        raise ValueError(f"The operator list {path} {error}") from None
    keys = 1
    if tree and isinstance(content, dict) and content.keys() & {"include", "exclude"}:
        keys = sum(key.value == kind for key, _ in tree.value) or int(kind in content)  # it may be merged in
        content = content.get(kind) or []
    elif not isinstance(content, list):
        found = "nothing" if content is None else f"{content!r:.80}"
        raise ValueError(f"The operator list {path} must have an 'include:' or 'exclude:' list, but holds {found}")
    if not isinstance(content, list) or not all(isinstance(name, str | None) for name in content):
        raise ValueError(f"In the operator list {path}, '{kind}:' must be a list of names, but is {content!r:.80}")
    names = [name.strip() for name in content if name]
    if not keys:
        warnings.warn(f"The operator list {path} was passed as {kind}, but has no '{kind}:' list.", stacklevel=5)
    elif keys > 1:
        warnings.warn(f"The operator list {path} has {keys} '{kind}:' keys, and only the last counts.", stacklevel=5)
    elif kind == "include" and not names:
        warnings.warn(f"The operator list {path} has an empty 'include:' list, which is ignored.", stacklevel=5)
    return names


def _warn_of_unknown(names: list[str], kind: str) -> None:
    """One warning for all, since a list written for upstream can name hundreds of operators that we lack."""
    unknown = [name for name in dict.fromkeys(names) if name not in KNOWN]
    if not unknown:
        return
    nearest = {name: difflib.get_close_matches(name.lower(), KNOWN, n=1) for name in unknown[:MOST_NAMES_COMPARED]}
    unknown.sort(key=lambda name: not nearest.get(name))
    shown = [
        f"{name!r} (did you mean {nearest[name][0]!r}?)" if nearest[name] else repr(name)
        for name in unknown[:MOST_NAMES_IN_A_WARNING]
    ]
    if len(unknown) > len(shown):
        shown.append(f"and {len(unknown) - len(shown)} more")
    warnings.warn(f"flag_gems ignores unknown operators in {kind}: {', '.join(shown)}", stacklevel=5)
