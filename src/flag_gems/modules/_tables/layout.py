"""Where each feature and each table lies, on the host and on the device."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ...kernels.common.dtypes import computed_in
from ...kernels.common.features import Extents, Feature
from ...kernels.tables.rules import FACTS
from ...ops.tables import NAME
from ...runtime.compat import cuda
from ...runtime.compat.tensors import PLAIN
from ...runtime.fallback import UnsupportedError
from ...runtime.operand import VECTOR_BYTES

# A feature's table, that table's shape, dtype and device, its mode and its padding id.
Description = tuple[int, Sequence[int], torch.dtype, torch.device, str, int | None]

_captured: dict[int, Tensor] = {}  # CUDA graphs read these for as long as they like


class Layout:
    """It holds no table, so it suits any that have the same description."""

    def __init__(self, described: tuple[Description, ...]) -> None:
        tables, shapes, dtypes, devices, modes, paddings = zip(*described, strict=True)
        if len(set(dtypes)) > 1 or len(set(devices)) > 1:
            found = sorted({f"{dtype} on {device}" for dtype, device in zip(dtypes, devices, strict=True)})
            raise RuntimeError(f"{NAME}(): expected tables of one dtype on one device, but got {' and '.join(found)}")
        if odd := set(modes) - {"sum", "mean"}:
            raise ValueError(f"{NAME}(): mode must be 'sum' or 'mean', but is {odd.pop()!r}")
        self.dtype, self.device, self.has_means = dtypes[0], devices[0], "mean" in modes
        self.wide_dtype = computed_in(self.dtype)  # of sums, scales and state
        self.shapes = list(dict(zip(tables, shapes, strict=True)).values())
        self.first_keys = [0, *itertools.accumulate(rows for rows, _ in self.shapes)]
        widths = [width for _, width in shapes]
        starts = [0, *itertools.accumulate(widths)]
        self.features = [
            Feature(rows, width, -1 if padding is None else padding, mode == "mean", start, k, self.first_keys[k])
            for k, (rows, width), mode, padding, start in zip(tables, shapes, modes, paddings, starts, strict=False)
        ]
        counts = len(described), len(self.shapes), self.first_keys[-1]
        self.extents = Extents(*counts, max(map(math.prod, shapes)), starts[-1], max(widths), math.gcd(*widths))

    @functools.cached_property
    def facts(self) -> Tensor:
        return torch.tensor(self.features, device=self.device)

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is recording what happens to the tables."""
        return cuda.is_capturing(self.device)

    def addresses_of(self, tables: Sequence[Tensor]) -> Tensor:
        """As `Features.addresses`."""
        return self._kept(_addresses(self, _starts_of(tables)))

    def targets_of(self, numbers: Sequence[int], tensors: Sequence[Tensor] = (), is_rowwise: bool = False) -> Tensor:
        """As `Targets.facts`, for the tables of these numbers. `tensors` has all their weights, then each state."""
        return self._kept(_targets(self, tuple(numbers), _starts_of(tensors), is_rowwise))

    def _kept(self, uploaded: Tensor) -> Tensor:
        if self.is_capturing():
            _captured[id(uploaded)] = uploaded
        return uploaded


layout_of = functools.cache(Layout)


def _starts_of(tensors: Iterable[Tensor]) -> tuple[int, ...]:
    starts = []
    for tensor in tensors:
        if type(tensor) not in PLAIN or not tensor.is_contiguous() or (start := tensor.data_ptr()) % VECTOR_BYTES:
            raise UnsupportedError("tables that are not plain, contiguous and aligned tensors")
        starts.append(start)
    return tuple(starts)


# Tables seldom move, so with these caches a step seldom copies anything to the device.
@functools.lru_cache(maxsize=256)
def _addresses(layout: Layout, starts: tuple[int, ...]) -> Tensor:
    return torch.tensor([starts[feature.table] for feature in layout.features], device=layout.device)


@functools.lru_cache(maxsize=256)
def _targets(layout: Layout, numbers: tuple[int, ...], starts: tuple[int, ...], is_rowwise: bool) -> Tensor:
    facts = [[0] * FACTS.value for _ in range(len(layout.shapes) + 1)]
    for place, number in enumerate(numbers):
        facts[number][0] = width = layout.shapes[number][1]
        for k, start in enumerate(starts[place :: len(numbers)]):
            row_bytes = width * layout.dtype.itemsize if k == 0 else 4 if is_rowwise else 4 * width
            facts[number][1 + k] = start - layout.first_keys[number] * row_bytes
    return torch.tensor([*itertools.chain(*facts), *layout.first_keys[1:]], device=layout.device)
