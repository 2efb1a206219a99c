"""Reads the YAML files that users write: operator lists, and the benchmarks' shape files."""

from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from pathlib import Path
from typing import Any

import yaml

# Upstream's largest such file has about a quarter of the values. Within these limits, reading one takes under a second.
MOST_BYTES, MOST_VALUES, MOST_LEVELS = 256 << 10, 10_000, 20


def read_yaml(path: Path) -> tuple[Any, Any]:
    """The content, and its tree of nodes. The message of a ValueError goes after the file's name."""
    with path.open("rb") as file:
        raw = file.read(MOST_BYTES + 1)
    if len(raw) > MOST_BYTES:
        raise ValueError(f"is larger than the limit of {MOST_BYTES >> 10} KB")
    # Names are ASCII, so a byte of another encoding can only be in a comment or an unknown name.
    encoding = "utf-16" if raw.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig"
    try:
        loader = _LimitedLoader(raw.decode(encoding, errors="replace").expandtabs())
        tree = loader.get_single_node()
        written = tree and yaml.MappingNode(tree.tag, list(tree.value))  # constructing merges keys into the tree
        return tree and loader.construct_document(tree), written
    except _LimitError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"is not valid YAML: {error}") from None


class _LimitError(ValueError):
    pass


class _LimitedLoader(yaml.SafeLoader):
    """An alias counts as all that it stands for, since a few nested ones can stand for billions of values."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values = self._level = 0
        self._extents: dict[Any, tuple[int, int]] = {}  # the values and the levels of each finished node
        self._deepest = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            node = super().compose_node(parent, index)
            self._count(*self._extents.get(node, (1, MOST_LEVELS)))  # one that is unfinished contains itself
            return node
        values, outer_deepest, self._deepest = self._values, self._deepest, 0
        self._count(1, 1)
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        self._extents[node] = self._values - values, self._deepest - self._level
        self._deepest = max(self._deepest, outer_deepest)
        return node

    def _count(self, values: int, levels: int) -> None:
        self._values, self._deepest = self._values + values, max(self._deepest, self._level + levels)
        if self._values > MOST_VALUES:
            raise _LimitError(f"has more than the limit of {MOST_VALUES:,} values, counting what its aliases repeat")
        if self._deepest > MOST_LEVELS:
            raise _LimitError(f"is nested more deeply than the limit of {MOST_LEVELS} levels")
