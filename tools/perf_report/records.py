"""Reads the JSON records that docs/benchmarks.md describes."""

import json
import math
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

NEWEST_FORMAT = 1


class RecordError(ValueError):
    """The message names the file and what is wrong with it."""


@dataclass(frozen=True)
class Row:
    detail: str
    native_ms: float
    gems_ms: float
    noise: float | None = None
    rival_ms: float | None = None
    compiled_ms: float | None = None
    csr_ms: float | None = None
    copy_share: float | None = None
    tflops: float | None = None
    native_mb: float | None = None
    gems_mb: float | None = None
    label: str = ""  # where the detail is not in words; earlier records have none

    @property
    def speedup(self) -> float:
        return self.native_ms / self.gems_ms


@dataclass(frozen=True)
class Table:
    operator: str
    dtype: str
    mode: str
    rows: list[Row]

    @property
    def title(self) -> str:
        """Upstream's console adds "backward" to the name of a backward operator that is timed through autograd."""
        return re.sub("_backward backward$", "_backward through out.backward", self.operator)


@dataclass(frozen=True)
class Record:
    card: str
    commit: str | None
    versions: dict[str, str]
    tables: list[Table]
    exported: str | None = None  # the SHA-256 of the file for upstream that it measures


def read_record(path: Path) -> Record:
    try:
        content = path.read_bytes()
        if not content.strip():
            raise RecordError("it is empty, as it is when no benchmark was timed")
        return _record(json.loads(content))
    except OSError as error:
        cause = error.strerror
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        cause = f"it is not JSON, as `--record json` writes it ({error})"
    except RecordError as error:
        cause = str(error)
    raise RecordError(f"cannot read the record {path}: {cause}")


def read_publishable(path: Path) -> Record:
    """For the manual, whose every figure must be of code that a reader can check out."""
    record = read_record(path)
    if not record.commit or record.commit.endswith("-dirty"):
        cause = "was measured with local changes" if record.commit else "names no commit"
        raise RecordError(f"cannot publish the record {path}, because it {cause}. Commit your work, and measure again")
    return record


def _record(found: Any) -> Record:
    version = _field(found, "format_version", int, "it")
    if not 1 <= version <= NEWEST_FORMAT:
        raise RecordError(f"it has format {version}, and this release reads formats up to {NEWEST_FORMAT}")
    tables = [_table(table, f"table {n}") for n, table in enumerate(_field(found, "tables", list, "it"), 1)]
    if not tables:
        raise RecordError("it has no tables")
    versions = _field(found, "versions", dict, "it")
    return Record(
        card=_field(found, "card", str, "it"),
        commit=None if found.get("commit") is None else _field(found, "commit", str, "it"),
        versions={name: _field(versions, name, str, "`versions`") for name in ("torch", "triton")},
        tables=tables,
        exported=_field(found, "exported", str, "it") if "exported" in found else None,
    )


def _table(found: Any, where: str) -> Table:
    operator, dtype, mode = (_field(found, key, str, where) for key in ("operator", "dtype", "mode"))
    rows = [_row(row, f"row {n} of {where}") for n, row in enumerate(_field(found, "rows", list, where), 1)]
    if not rows:
        raise RecordError(f"{where} has no rows")
    return Table(operator, dtype.removeprefix("torch."), mode, rows)


def _row(found: Any, where: str) -> Row:
    detail = _field(found, "detail", str, where)
    optional = [field.name for field in fields(Row) if field.default is None]
    keys = ["native_ms", "gems_ms", *[key for key in optional if found.get(key) is not None]]
    figures = {key: _field(found, key, float, where) for key in keys}
    for key, figure in figures.items():
        if not 0 <= figure < math.inf or (figure == 0 and key.endswith("_ms")):
            raise RecordError(f"`{key}` in {where} is {figure}, which is no measurement")
    return Row(detail, **figures, label=_field(found, "label", str, where) if "label" in found else "")


def _field(parent: Any, key: str, kind: type, where: str) -> Any:
    if not isinstance(parent, dict) or key not in parent:
        raise RecordError(f"{where} has no `{key}`")
    value = parent[key]
    if type(value) is not kind and (kind, type(value)) != (float, int):
        wanted = {int: "a whole number", float: "a number", str: "text", list: "a list", dict: "an object"}[kind]
        raise RecordError(f"`{key}` in {where} should be {wanted}, but is {value!r:.40}")
    return value
