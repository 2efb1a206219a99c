"""Makes torch.compile run one more pass on its joint graphs. Nothing here may run before Dynamo has been imported.

Has run with torch 2.11 and 2.13. On a release that lacks one of the names in `switch`, compiled code stays as it is.
"""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

from ..fallback import warn_of_slow_path
from .dispatcher import hide_from_compile

MODULE, SETTING = "torch._dynamo", "joint_custom_post_pass"
INHERITED = "partitioner_tag", "recompute", "ac_graph_id", "stack_trace", "custom"


class Rewriting:
    """`rewrite` changes a graph in place. Cached graphs are reused while `files` and `settings()` stay the same.

    While it is switched on, `is_wanted` decides for each call of a compiled function.
    """

    def __init__(
        self,
        rewrite: Callable[[Graph], None],
        files: Sequence[Path],
        settings: Callable[[], Any],
        is_wanted: Callable[[], bool],
    ) -> None:
        self.rewrite, self.files, self.settings = rewrite, tuple(map(str, files)), settings
        self._is_wanted = is_wanted
        self._stance: Any = None  # Dynamo's own `_callback_from_stance`

    def switch(self, on: bool) -> None:
        frames: Any = sys.modules[MODULE].eval_frame
        current = getattr(frames, "_callback_from_stance", None)
        if on and not (current and hasattr(frames, "innermost_backend")):
            warn_of_slow_path("torch", torch.__version__, "torch.compile fuses nothing of ours inside a context")
        elif on and current != self._callback_for:
            self._stance, frames._callback_from_stance = self._stance or current, self._callback_for
        elif not on and current == self._callback_for:
            frames._callback_from_stance = self._stance

    def register(self, name: str) -> None:
        def backend(graph: Any, inputs: Any, mode: str | None = None, options: Any = None) -> Any:
            inductor = torch._TorchCompileInductorWrapper(mode, options, None)
            inductor.config = self.added_to(inductor.config)
            return inductor(graph, inputs)

        sys.modules[MODULE].register_backend(backend, name)

    def added_to(self, config: dict[str, Any]) -> dict[str, Any]:
        from torch._inductor import config as defaults

        users = config.get(SETTING, getattr(defaults, SETTING))
        return config | {
            SETTING: _pass_class()(self, users if isinstance(users, list | tuple) else [users] if users else [])
        }

    def _callback_for(self, callback: Any) -> Any:
        callback = self._stance(callback)
        if not callback or isinstance(callback, _Callback) or not self._is_wanted():
            return callback
        backend = sys.modules[MODULE].eval_frame.innermost_backend(callback)
        return _Callback(self, callback, backend) if type(backend) is torch._TorchCompileInductorWrapper else callback


hide_from_compile(Rewriting._callback_for)


class _Callback:
    """Compiles a frame as `callback` does, with our pass.

    Dynamo keeps code for each backend, and takes this for one. So a function has its own code for each state.
    """

    def __init__(self, rewriting: Rewriting, callback: Any, backend: Any) -> None:
        self._rewriting, self._callback, self._backend = rewriting, callback, backend

    def __eq__(self, other: object) -> bool:
        return type(other) is _Callback and (self._backend is other._backend or self._backend == other._backend)

    def __hash__(self) -> int:
        return 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.convert_frame.compile_lock:
            before = self._backend.config
            try:
                self._backend.config = self._rewriting.added_to(before)
                return self._callback(*args, **kwargs)
            finally:
                self._backend.config = before


@functools.cache
def _pass_class() -> Any:
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    class JointPass(CustomGraphPass):
        """The user's passes go first, and see the graph that they always did."""

        def __init__(self, rewriting: Rewriting, users: Sequence[Any]) -> None:
            self._rewriting, self._users = rewriting, users

        def __call__(self, graph: Graph) -> None:
            for graph_pass in (*self._users, self._rewriting.rewrite):
                graph_pass(graph)

        def __deepcopy__(self, _: Any) -> "JointPass":
            return self

        def uuid(self) -> Any:
            """None keeps a graph out of the caches, as a pass without a uuid would."""
            theirs = [own.uuid() if isinstance(own, CustomGraphPass) else None for own in self._users]
            files = (*self._rewriting.files, __file__)
            return (get_hash_for_files(files), repr(self._rewriting.settings()), *theirs) if all(theirs) else None

    return JointPass


def traced_into(before: Node, function: Callable[..., Any], *arguments: Any) -> Node:
    """Inserts the nodes of `function(*arguments)` ahead of a node. The arguments may hold nodes, at any depth."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._inductor.decomposition import select_decomp_table
    from torch.fx.experimental.proxy_tensor import make_fx

    inputs: dict[Node, None] = {}
    torch.fx.node.map_arg(arguments, lambda node: inputs.setdefault(node))

    def of_values(*values: Any) -> Any:
        return function(*torch.fx.node.map_arg(arguments, dict(zip(inputs, values, strict=True)).__getitem__))

    with before.meta["val"].fake_mode, enable_python_dispatcher():
        # Nodes may share one fake tensor, which the tracer would take for one input.
        values = [value.detach() if torch.is_tensor(value := node.meta["val"]) else value for node in inputs]
        traced = make_fx(of_values, select_decomp_table())(*values).graph
    traced.eliminate_dead_code()
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    with before.graph.inserting_before(before):
        result: Any = before.graph.graph_copy(traced, copies)
    for node in set(copies.values()).difference(inputs):
        node.meta |= {key: before.meta[key] for key in INHERITED if key in before.meta}
    return result


def are_same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether that is certain without a new guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return len(first) == len(second) and all(map(statically_known_true, map(operator.eq, first, second)))


def likely_size(size: Any) -> int:
    """The size in the call that is being compiled, or 0 if it depends on data."""
    return size if isinstance(size, int) else size.node.hint or 0
