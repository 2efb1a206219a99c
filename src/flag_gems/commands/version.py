"""The card, the releases, and whatever is turned off, for a bug report. It builds nothing of ours."""

import importlib
import platform
from collections import Counter
from collections.abc import Iterator
from importlib import metadata

import torch
import triton
from tabulate import tabulate

from .. import __version__
from ..patches import _torch_geometric, _transformers
from ..runtime import build, cpp_executor, device
from ..runtime.compat import dynamo


def description() -> str:
    cards = Counter(map(_card, range(device.GPU_COUNT)))
    found = ", ".join(f"{count} x {card}" for card, count in cards.items())
    rows = [
        ("GPU", found or ("none; kernels run in Triton's interpreter" if device.INTERPRETED else "none")),
        ("Python", platform.python_version()),
        ("torch", torch.__version__),
        ("Triton", triton.__version__),
        ("PyTorch Geometric", _release_of(_torch_geometric.NAME) or "not installed"),
        ("transformers", _release_of(_transformers.NAME) or "not installed"),
        ("Kernel cache", triton.knobs.cache.dir),
        ("Turned off", "\n".join(_turned_off()) or "nothing"),
    ]
    return f"flag_gems {__version__}\n{tabulate(rows, tablefmt='plain', disable_numparse=True)}"


def _card(number: int) -> str:  # pragma: no cover - asks a GPU
    card = torch.cuda.get_device_properties(number)
    return card.name if torch.version.hip else f"{card.name} (sm_{card.major}{card.minor})"


def _release_of(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)


def _turned_off() -> Iterator[str]:
    if reason := device.why_off():
        yield f"everything, because {reason}"
        return
    if reason := build.why_not_built() if cpp_executor.is_wanted() else "FLAG_GEMS_EXECUTOR=python is set":
        yield f"the C++ executor, because {reason}"
    if device.vendor_name == "amd" or not device.KNOWN_TRITON:
        cause = "the card is AMD's" if device.KNOWN_TRITON else "we don't know this release of Triton"
        yield f"launches from C++, and the kernels that use shared memory, because {cause}"
    importlib.import_module(dynamo.MODULE)
    if not dynamo.is_known():
        yield "fusing under torch.compile, because we don't know this release of torch"
    for library, adapter in ("PyTorch Geometric", _torch_geometric), ("transformers", _transformers):
        if (release := _release_of(adapter.NAME)) and not adapter.is_known(release):
            yield f"fusing in {library}, because we don't know this release of it"
