"""Adapters for other libraries. `use_gems()` turns each on, if its library is in use."""

from ..dispatch.contexts import adapters as _adapters
from . import _torch_geometric

_adapters.add(_torch_geometric.NAME, "torch_geometric", _torch_geometric.switch)
