"""The first text of a new operator. It runs as it stands, and copies its first tensor."""

import keyword
from collections.abc import Sequence
from typing import Any

import torch

from flag_gems.runtime.compat import dispatcher

OPERATOR = '''\
"""{name}."""

import logging
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime import torch_device_fn
from ..utils import libentry

logger = logging.getLogger(__name__)

BLOCK = 1024


@libentry()
@triton.jit(debug=True, do_not_specialize=["numel"])  # without `debug`, a GPU skips `tl.device_assert`
def {kernel}(out: tl.tensor, inp: tl.tensor, numel: tl.tensor, BLOCK: tl.constexpr) -> None:
    """TODO: the formula and the shapes. So far out[p] = inp[p], for each of `numel` positions."""
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = position < numel
    tl.store(out + position, tl.load(inp + position, mask=live), mask=live)


def {name}({parameters}) -> {result}:
    """TODO: the formula, for `aten.{name}`."""
    # TODO: raise PyTorch's exception for bad arguments, and NotImplementedError for forms that PyTorch should run.
    result = {target}
    with torch_device_fn.device({first}.device):
        grid = (triton.cdiv({first}.numel(), BLOCK),)
        {kernel}[grid](result, {first}.contiguous(), {first}.numel(), BLOCK)
    logger.debug("GEMS {log}")
    return {returned}
'''

ENTRY = '''

@traits(dtypes=(*FLOATS, *INTEGERS, torch.bool), tolerance=0, is_differentiable=True)
def {entry}_inputs(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """`torch.{entry}`"""
    # TODO: these are guessed from the schema, and the traits are the defaults.
{samples}
'''

PLACE_OF_NEW_ROWS = "    # `make new-op` adds its row above this line.\n"

# By the schema's type: the annotation, and a guess at a sample.
TYPES = {
    "Tensor": ("Tensor", "whole_numbers(shape, dtype, device)"),
    "int": ("int", "0"),
    "float": ("float", "2.0"),
    "bool": ("bool", "False"),
    "str": ("str", '""'),
    "number": ("float", "2"),
}
SAMPLES_BY_NAME = {
    "mask": "whole_numbers(shape, dtype, device) > 0",
    **dict.fromkeys(("index", "indices"), "random_rows(shape, device)"),
}


def aten_names() -> set[str]:
    return {name[6:].partition(".")[0] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")}


def overloads_of(name: str) -> list[Any]:
    """Those that need a row. PyTorch computes a generated `out=` overload with the functional one."""

    def needs_row(overload: Any) -> bool:
        schema = overload._schema
        is_composed = torch.Tag.generated in overload.tags and dispatcher.out_names(overload)
        returns_tensors = {str(item.type) for item in schema.returns} == {"Tensor"}
        is_usual = "dimname" not in schema.overload_name.lower() and not is_composed and not overload.is_view
        return (
            torch._C._dispatch_has_kernel(overload.name()) and is_usual and returns_tensors and bool(_tensors(overload))
        )

    packet = getattr(torch.ops.aten, name)
    return list(filter(needs_row, [getattr(packet, overload) for overload in packet.overloads()]))


def operator_file(name: str, overloads: Sequence[Any]) -> str:
    main = next((overload for overload in overloads if not dispatcher.out_names(overload)), overloads[0])
    tensors, results = _tensors(main), len(main._schema.returns)
    target = tensors[0] if name.endswith("_") else f"{tensors[0]}.new_empty({tensors[0]}.shape)"
    if any(dispatcher.out_names(overload) == ["out"] for overload in overloads):
        target += f" if out is None else out.resize_({tensors[0]}.shape)"
    return OPERATOR.format(
        name=name,
        kernel=f"gems_{name.strip('_')}_kernel",
        parameters=", ".join(_parameters(overloads)),
        result="Tensor" if results == 1 else f"tuple[{', '.join(['Tensor'] * results)}]",
        first=tensors[0],
        target=target,
        log=name.upper(),
        returned=", ".join(["result"] * results),
    )


def with_row(registry: str, name: str, overloads: Sequence[Any]) -> str:
    names = " ".join(overload._schema.overload_name or "default" for overload in overloads)
    keys = ", COMPOSITE" * any(map(_is_composite, overloads))
    row = f'    Row("{name}", {name}, "{names}"{keys}, is_planned=False),\n'
    registry = registry.replace("\nfrom .ops", f"\nfrom .ops.{name} import {name}\nfrom .ops", 1)
    return registry.replace(PLACE_OF_NEW_ROWS, row + PLACE_OF_NEW_ROWS)


def samples_entry(name: str, overloads: Sequence[Any]) -> str:
    def sample(overload: Any) -> str:
        required = [item for item in overload._schema.arguments if not (item.has_default_value() or item.is_out)]
        guesses = {item: SAMPLES_BY_NAME.get(item.name) or _translated(str(item.type))[1] for item in required}
        keywords = ", ".join(f'"{item.name}": {guess}' for item, guess in guesses.items() if item.kwarg_only)
        items = [guess for item, guess in guesses.items() if not item.kwarg_only] + [f"{{{keywords}}}"] * bool(keywords)
        return f"    yield {', '.join(items)}{',' * (len(items) == 1)}"

    return ENTRY.format(entry=name.strip("_"), samples="\n".join(dict.fromkeys(map(sample, overloads))))


def _is_composite(overload: Any) -> bool:
    return dispatcher.has_kernel(overload, "CompositeImplicitAutograd")


def _tensors(overload: Any) -> list[str]:
    return [_name_of(item) for item in overload._schema.arguments if str(item.type) == "Tensor" and not item.is_out]


def _name_of(parameter: Any) -> str:
    return "inp" if parameter.name == "self" else parameter.name + "_" * keyword.iskeyword(parameter.name)


def _translated(kind: str) -> tuple[str, str]:
    outer, _, inner = kind.removesuffix("]").partition("[")
    if not inner:
        return TYPES.get(kind, ("object", "None"))
    annotation, sample = _translated(inner)
    return (f"Sequence[{annotation}]", f"[{sample}]") if outer == "List" else (f"{annotation} | None", "None")


def _parameters(overloads: Sequence[Any]) -> list[str]:
    """One list that takes the arguments of every overload."""
    places: dict[int | str, list[Any]] = {}
    for overload in overloads:
        for place, item in enumerate(overload._schema.arguments):
            places.setdefault(item.name if item.kwarg_only else place, []).append(item)
    positional, keywords, names = list[str](), list[str](), set[str]()
    for key, items in places.items():
        is_missing = len(items) < len(overloads)
        kinds = [part for item in items for part in _translated(str(item.type))[0].split(" | ")] + ["None"] * is_missing
        group, name = keywords if isinstance(key, str) else positional, _name_of(items[0])
        defaults = [item.default_value for item in items if item.has_default_value()] + [None] * is_missing
        group.append(f"{name}{'_' * (name in names)}: {' | '.join(dict.fromkeys(kinds))}")
        group[-1] += f" = {defaults[0]!r}" if defaults else ""
        names.add(name)
    return [*positional, *["*"] * bool(keywords), *keywords]
