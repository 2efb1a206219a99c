"""Triton kernels that replace PyTorch's indexing operators inside `with flag_gems.use_gems():`."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import derivatives as _derivatives  # noqa: F401
from . import fused, modules, ops, optim, runtime, testing, utils
from . import patches as _patches  # noqa: F401
from . import registry as _registry
from .comparison.timing import compare
from .dispatch import shortcuts as _shortcuts  # noqa: F401
from .dispatch.aliases import index_select_backward, take_out
from .dispatch.aliases import taking_x_for_inp as _taking_x_for_inp
from .dispatch.contexts import (
    all_registered_keys,
    all_registered_ops,
    disable,
    enable,
    only_enable,
    report,
    setup_flaggems_logging,
    use_gems,
)
from .dispatch.direct import bsr_dense_mm
from .dispatch.direct import publish as _publish
from .dispatch.overrides import FallbackError
from .runtime.device import device, vendor_name

__version__ = "0.1.0"

# One function for each name in the registry.
if _TYPE_CHECKING:
    from .registry import *  # noqa: F403
globals().update({name: _publish(row) for name, row in _registry.PUBLIC.items()})
scatter_add_ = _taking_x_for_inp(globals()["scatter_add_"])
scatter_reduce_out = ops.scatter_reduce_out = globals()["scatter_reduce"]  # type: ignore[attr-defined]

__all__ = [
    "FallbackError",
    "all_registered_keys",
    "all_registered_ops",
    "bsr_dense_mm",
    "compare",
    "device",
    "disable",
    "enable",
    "fused",
    "index_select_backward",
    "modules",
    "only_enable",
    "ops",
    "optim",
    "report",
    "runtime",
    "scatter_reduce_out",
    "setup_flaggems_logging",
    "take_out",
    "testing",
    "use_gems",
    "utils",
    "vendor_name",
]
__all__ += _registry.NAMES
