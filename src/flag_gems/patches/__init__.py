"""Adapters for other libraries, and for PyTorch's checkpoints and optimizers. None makes its library be imported."""

from ..dispatch.state import adapters as _adapters
from . import _checkpoint, _optimizers, _torch_geometric, _transformers

_checkpoint.install()
_optimizers.install()
_adapters.add(_torch_geometric.NAME, "torch_geometric", _torch_geometric.new_switch)
_adapters.add(_transformers.NAME, _transformers.MODULE, _transformers.new_switch)
