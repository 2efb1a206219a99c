"""Makes torch.compile run one more pass on its joint graphs. Nothing here may run before Dynamo has been imported.

Has run with torch 2.11 to 2.14. On a release that lacks a name in `is_known`, compiled code stays as it is.
"""

import copy
import functools
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

from ..fallback import warn_of_slow_path
from .dispatcher import hide_from_compile

MODULE, JOINT, LATER = "torch._dynamo", "joint_custom_post_pass", "post_grad_custom_pre_pass"
NOTE = "flag_gems: "
INHERITED = "partitioner_tag", "recompute", "ac_graph_id", "stack_trace", "custom"


def is_known() -> bool:
    frames = sys.modules[MODULE].eval_frame
    return hasattr(frames, "_callback_from_stance") and hasattr(frames, "innermost_backend")


class Rewriting:
    """`rewrite` changes a graph in place, or returns why it did not. `count` is given that at each run of the graph.

    Cached graphs are reused while `files` and `settings()` stay the same.
    While it is switched on, `is_wanted` decides for each call of a compiled function.
    """

    def __init__(
        self,
        rewrite: Callable[[Graph], str | None],
        files: Sequence[Path],
        settings: Callable[[], Any],
        is_wanted: Callable[[], bool],
        count: Callable[[str | None], None],
    ) -> None:
        self.rewrite, self.files, self.settings = rewrite, tuple(map(str, files)), settings
        self._is_wanted, self._count = is_wanted, count
        self._stance: Any = None  # Dynamo's own `_callback_from_stance`
        self._name, self._latest = "", threading.local()

    def is_in_use(self) -> bool:
        """While it is switched on: whether the compiled function that this thread called last gets the pass."""
        return getattr(self._latest, "gets_the_pass", False)

    def new_switch(self) -> Callable[[bool], None]:
        frames, patch = sys.modules[MODULE].eval_frame, self._callback_for

        def switch(on: bool) -> None:
            if on:
                self._stance, frames._callback_from_stance = self._stance or frames._callback_from_stance, patch
            elif frames._callback_from_stance is patch:
                frames._callback_from_stance = self._stance

        def warn(on: bool) -> None:
            if on:
                warn_of_slow_path("torch", torch.__version__, "torch.compile fuses nothing of ours inside a context")

        return switch if is_known() else warn

    def register(self, name: str) -> None:
        def backend(graph: Any, inputs: Any, mode: str | None = None, options: Any = None) -> Any:
            return self.compiled(torch._TorchCompileInductorWrapper(mode, options, None), graph, inputs)

        self._name = name
        sys.modules[MODULE].register_backend(backend, name)

    def compiled(self, inductor: Any, *args: Any, **kwargs: Any) -> Any:
        """What `inductor` returns, with our passes added to its settings.

        A graph from the caches skips the passes, but repeats what was added to Inductor's counters while its code
        was generated. So a second pass, which runs at that time, puts the first one's answers there.
        """
        from torch._inductor import config as defaults

        counters, answers = sys.modules[MODULE].utils.counters, list[str]()
        before = counters["inductor"].copy()
        users = {setting: inductor.config.get(setting, getattr(defaults, setting)) for setting in (JOINT, LATER)}
        passes: dict[str, Any] = {JOINT: lambda graph: answers.append(self.rewrite(graph) or "")}
        if not users[LATER]:  # which may take further arguments
            passes[LATER] = lambda _: counters["inductor"].update(NOTE + answer for answer in answers)
        inductor.config = inductor.config | {key: _pass_class()(self, users[key], own) for key, own in passes.items()}
        function = inductor(*args, **kwargs)
        answers += [key.removeprefix(NOTE) for key in counters["inductor"] - before if key.startswith(NOTE)]
        if not (answers and inspect.isfunction(function)):
            return function
        count, answer = self._count, min(answers, key=len) or None

        @functools.wraps(function)
        def counted(*arguments: Any) -> Any:
            count(answer)
            return function(*arguments)

        return counted

    def _callback_for(self, callback: Any) -> Any:
        callback = self._stance(callback)
        if not callback or isinstance(callback, _Callback) or not self._is_wanted():
            return callback
        backend = sys.modules[MODULE].eval_frame.innermost_backend(callback)
        is_inductor = type(backend) in (torch._TorchCompileInductorWrapper, _inductor_class(self))
        self._latest.gets_the_pass = is_inductor or getattr(backend, "compiler_name", None) == self._name
        return _Callback(self, callback, backend) if is_inductor else callback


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
            before = type(self._backend)
            try:
                self._backend.__class__ = _inductor_class(self._rewriting)
                return self._callback(*args, **kwargs)
            finally:
                self._backend.__class__ = before


@functools.cache
def _inductor_class(rewriting: Rewriting) -> Any:
    class Inductor(torch._TorchCompileInductorWrapper):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            plain: Any = copy.copy(self)
            plain.__class__ = torch._TorchCompileInductorWrapper
            return rewriting.compiled(plain, *args, **kwargs)

    return Inductor


@functools.cache
def _pass_class() -> Any:
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    class Pass(CustomGraphPass):
        """The user's passes go first, and see the graph that they always did."""

        def __init__(self, rewriting: Rewriting, users: Any, own: Callable[[Graph], None]) -> None:
            self._rewriting, self._own = rewriting, own
            self._users = users if isinstance(users, list | tuple) else [users] if users else []

        def __call__(self, graph: Graph) -> None:
            for graph_pass in (*self._users, self._own):
                graph_pass(graph)

        def __deepcopy__(self, _: Any) -> "Pass":
            return self

        def uuid(self) -> Any:
            """None keeps a graph out of the caches, as a pass without a uuid would."""
            theirs = [own.uuid() if isinstance(own, CustomGraphPass) else None for own in self._users]
            files = (*self._rewriting.files, __file__)
            return (get_hash_for_files(files), repr(self._rewriting.settings()), *theirs) if all(theirs) else None

    return Pass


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
