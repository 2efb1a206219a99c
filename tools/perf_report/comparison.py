"""Pairs the rows of two records, and decides which differences are more than noise."""

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from .records import Record, Row, Table

LEAST_NOISE = 0.03  # allows for what changes between processes and not between rounds, such as where tensors lie


@dataclass(frozen=True)
class Pair:
    after: Row
    before: Row | None

    @property
    def label(self) -> str:
        """The row's label, or else its detail with shapes written as 64x64."""
        if self.after.label:
            return self.after.label
        label = re.sub(r"torch\.Size\(\[([\d, ]*)\]\)", lambda m: m[1].replace(", ", "x") or "()", self.after.detail)
        label = re.sub(r"^\[([^][]*)\]( ?)", lambda m: m[1] + ("; " if m[2] else ""), label)
        return " ".join(label.split())

    @property
    def time_ratio(self) -> float | None:
        return self.after.gems_ms / self.before.gems_ms if self.before else None

    @property
    def noise(self) -> float:
        """Native's code is the same in both runs, so whatever slowed it is noise too."""
        assert self.before
        spread = max((self.before.noise or 0) + (self.after.noise or 0), LEAST_NOISE)
        return spread + max(self.after.native_ms / self.before.native_ms - 1, 0)

    @property
    def regressed(self) -> bool:
        return self.time_ratio is not None and self.time_ratio > 1 + self.noise


@dataclass(frozen=True)
class Section:
    table: Table
    pairs: list[Pair]


@dataclass(frozen=True)
class Comparison:
    after: Record
    before: Record | None
    sections: list[Section]
    dropped: int  # rows that only `before` has

    @property
    def compared(self) -> list[Pair]:
        return [pair for section in self.sections for pair in section.pairs if pair.before]

    @property
    def regressions(self) -> int:
        return sum(pair.regressed for pair in self.compared)


def compare(after: Record, before: Record | None = None) -> Comparison:
    """Rows pair up by operator, dtype, timer and detail; those alike in all four, by their order."""
    waiting: defaultdict[tuple[str, ...], deque[Row]] = defaultdict(deque)
    for table in before.tables if before else []:
        for row in table.rows:
            waiting[_key(table, row)].append(row)

    def pair(table: Table, row: Row) -> Pair:
        earlier = waiting[_key(table, row)]
        return Pair(row, earlier.popleft() if earlier else None)

    sections = [Section(table, [pair(table, row) for row in table.rows]) for table in after.tables]
    return Comparison(after, before, sections, sum(map(len, waiting.values())))


def by_title(sections: Sequence[Section]) -> dict[str, list[Section]]:
    """Joins the dtypes of each operator."""
    found: dict[str, list[Section]] = {}
    for section in sections:
        found.setdefault(section.table.title, []).append(section)
    return found


def _key(table: Table, row: Row) -> tuple[str, ...]:
    return table.operator, table.dtype, table.mode, row.detail
