"""Writes several files, or else none."""

import contextlib
import os
from pathlib import Path


def write_all(new: dict[Path, str], edited: dict[Path, str]) -> None:
    if existing := [str(path) for path in new if os.path.lexists(path)]:
        raise FileExistsError(f"nothing was written, because these exist: {', '.join(existing)}")
    with contextlib.ExitStack() as undo:
        for path, text in (new | edited).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            earlier = path.read_bytes() if os.path.lexists(path) else None
            with path.open("w", encoding="utf-8") as file:
                undo.callback(path.unlink) if earlier is None else undo.callback(path.write_bytes, earlier)
                file.write(text)
        undo.pop_all()
