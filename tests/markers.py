"""Gives a test the marker of each operator that it runs, so that `-m gather` selects all of gather's.

Operators of one file share their tests. A test is theirs if its name, module, code or parameters name one of them. A
test in `tests/ops` that runs operators and names none gets a warning, and needs a marker.
"""

import functools
import re
import types
import warnings
from pathlib import Path

import pytest

from flag_gems.dispatch import counts
from flag_gems.registry import NAMES, PUBLIC
from flag_gems.sample_calls import entry_of

OPERATOR_TESTS = Path(__file__).with_name("ops")
MODULES = {name.lstrip("_"): row.function.__module__ for name, row in PUBLIC.items()}  # by marker


# As the manual has it: the file that computes a gradient, and the file of the operator whose gradient it is.
GRADIENTS = [
    (module, MODULES[name])
    for marker, module in MODULES.items()
    for name in re.findall(r"gradient of `(\w+)`", entry_of(marker).__doc__ or "")
    if name in MODULES
]


def for_every_operator(test):
    """Gives a test every operator's marker."""
    return functools.reduce(lambda test, marker: getattr(pytest.mark, marker)(test), MODULES, test)


@pytest.fixture
def chosen_operators(request):
    """Those that `-m` names."""
    words = re.findall(r"\w+", request.config.getoption("markexpr"))
    names = [name for name in NAMES if name.lstrip("_") in words]
    return names or pytest.skip("a run of all tests covers this in another way")


def words_in(item):
    """The names that a parameter or a function mentions."""
    if hasattr(item, "overload"):  # of calls.py
        return {item.name}
    if isinstance(item, str):
        return set(re.findall(r"\w+", re.sub(r"__getitem__|\bx\[", "index ", item)))
    if isinstance(item, types.CodeType):
        return {*item.co_names, *words_in([part for part in item.co_consts if isinstance(part, types.CodeType)])}
    if isinstance(item, list | tuple):
        return {word for member in item for word in words_in(member)}
    return words_in(item.__code__) if hasattr(item, "__code__") else {getattr(item, "__name__", "")}


def pytest_configure(config):
    for marker in MODULES:
        config.addinivalue_line("markers", f"{marker}: tests of {marker}, and of the other operators of its file")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        words = words_in([*parameters.values(), *[mark.name for mark in item.iter_markers()]])
        if item.path.parent == OPERATOR_TESTS:
            words |= words_in([item.function, item.path.stem.removeprefix("test_")])
            tables = [table for table in vars(item.module).values() if isinstance(table, dict)]
            words |= words_in([table.get(key) for table in tables for key in parameters.values() if type(key) is str])
            words |= {marker for marker in MODULES if f"_{marker}_" in f"{item.originalname}_"}
        modules = {MODULES.get(word.lstrip("_")) for word in words}
        modules |= {backward for backward, forward in GRADIENTS if forward in modules}
        for marker in (marker for marker, module in MODULES.items() if module in modules):
            item.add_marker(marker)


@pytest.fixture(autouse=True)
def _notice_missing_markers(request):
    before = counts.snapshot()
    yield
    if request.node.path.parent == OPERATOR_TESTS:
        ran = {outcome[0].lstrip("_") for outcome in counts.added_in([(before, counts.snapshot())])}
        if ran and MODULES.keys().isdisjoint(mark.name for mark in request.node.iter_markers()):
            warnings.warn(f"{request.node.originalname} lacks a marker of {', '.join(sorted(ran))}", stacklevel=1)
