"""Shape files. One written for upstream has entries of other operators and forms, which are named and left out."""

import difflib
import inspect
import warnings
from pathlib import Path

import pytest

from flag_gems.dispatch.yaml_files import read_yaml


def read_shapes(path):
    """Each name's shapes, or None if they are not lists of sizes."""
    if path is None:
        return {}
    try:
        content, _ = read_yaml(Path(path))
    except OSError as error:
        raise pytest.UsageError(f"Cannot read the shape file {path}: {error}") from None
    except ValueError as error:
        raise pytest.UsageError(f"Cannot read the shape file {path}: it {error}") from None
    shapes = {str(name): _shapes_in(entry) for name, entry in content.items()} if isinstance(content, dict) else {}
    if content != {} and all(listed is None for listed in shapes.values()):
        raise pytest.UsageError(f"{path} must map each operator's name to `shapes:`, a list of lists of sizes")
    return shapes


def _shapes_in(entry):
    shapes = entry.get("shapes") if isinstance(entry, dict) else None
    if not (isinstance(shapes, list) and all(isinstance(shape, list) for shape in shapes)):
        return None
    try:
        return [list(map(_size_of, shape)) for shape in shapes]
    except (TypeError, ValueError, OverflowError):
        return None


def _size_of(item):
    if isinstance(item, bool) or int(item) != float(item):
        raise ValueError(f"{item} is no size")
    return int(item)


def listed_specs(shapes, name, from_shape, make_case):
    """None if the benchmark is to keep its own."""
    if name not in shapes:
        return None
    if shapes[name] is None:
        warnings.warn(f"The shape file's {name} is left out: its `shapes:` are not lists of sizes.", stacklevel=2)
        return None
    specs, signature = [], inspect.signature(make_case)
    for shape in shapes[name]:
        try:
            spec = from_shape(shape)
            signature.bind(None, *spec)
        except (TypeError, RuntimeError):
            wanted = ", ".join(list(signature.parameters)[1:]) if from_shape is tuple else "positive sizes"
            warnings.warn(f"The shape file's {shape} is left out: {name} takes {wanted}.", stacklevel=2)
        else:
            specs.append(spec)
    return specs if specs or not shapes[name] else None


def warn_of_unused(shapes, used):
    nearest = {name: difflib.get_close_matches(name, used, n=1, cutoff=0.8) for name in shapes if name not in used}
    if nearest:
        hints = [f"{name} (did you mean {found[0]}?)" for name, found in nearest.items() if found]
        others = [name for name, found in nearest.items() if not found]
        warnings.warn(f"No benchmark that ran takes the shape file's {', '.join(hints + others)}.", stacklevel=2)
