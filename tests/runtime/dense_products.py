"""Prints what dense `matmul` and `linear` give under each of PyTorch's layers, with our routing on or off.

Registrations can outlive a context, so test_composites.py runs each side in a fresh process.
"""

import contextlib
import json

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import flag_gems
from flag_gems.runtime import cpp_executor

from ..accuracy_utils import DEVICE, data


def layer(x, weight):
    return (functional.linear(x, weight, weight[0]) @ weight).sum()


def gradient(x, weight):
    return torch.autograd.grad(layer(x, weight.requires_grad_()).abs(), weight)[0]


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **kwargs or {})


def traced(mode, function):
    def call(x, weight):
        with mode(), Trace() as trace:
            function(x, weight)
        return trace.seen

    return call


def with_out(x, weight):
    out = torch.empty_like(x)
    torch.matmul(x, weight, out=out)
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        torch.matmul(x, weight.requires_grad_(), out=out)
    return out, out._version


def jagged(x, weight):
    nested = torch.nested.nested_tensor([x[0], x[1, :1]], layout=torch.jagged)
    return torch.autograd.grad(functional.linear(nested, weight.requires_grad_()).values().sum(), weight)[0]


def exported(x, weight):
    class Layer(torch.nn.Module):
        forward = staticmethod(layer)

    program = torch.export.export(Layer(), (x, weight))
    return [str(program.run_decompositions(table).graph) for table in ({}, None)]


def compiled_for_any_length(x, weight):
    torch._dynamo.reset()
    function = torch.compile(layer, backend="aot_eager", dynamic=True, fullgraph=True)
    weight.requires_grad_()
    first = torch.autograd.grad(function(x, weight), weight)[0]
    with torch.compiler.set_stance("fail_on_recompile"):
        return first, function(x.repeat(3, 1, 1), weight)


USES = {
    "gradient": gradient,
    "conjugate": lambda x, w: gradient((x * 1j).conj(), w.cfloat()),
    "negative": lambda x, w: gradient(torch._neg_view(x), w),
    "zero tensor": lambda x, w: gradient(torch._efficientzerotensor(x.shape, device=DEVICE), w) + 0,
    "func.grad": lambda x, w: torch.func.grad(layer, 1)(x, w),
    "func.hessian": lambda x, w: torch.func.hessian(layer, 1)(x, w),
    "func.vmap": lambda x, w: torch.func.vmap(torch.func.grad(layer, 1), (0, None))(x, w),
    "functionalize": lambda x, w: torch.autograd.grad(torch.func.functionalize(layer)(x, w.requires_grad_()), w),
    "subclass": lambda x, w: gradient(TwoTensor(x, 2 * x), TwoTensor(w, w.clone())).b,
    "mode": traced(contextlib.nullcontext, gradient),
    "mode without grad": traced(torch.no_grad, layer),
    "mode in inference": traced(torch.inference_mode, layer),
    "symbolic trace": lambda x, w: make_fx(gradient, tracing_mode="symbolic")(x, w).code,
    "export": exported,
    "compile": compiled_for_any_length,
    "out": with_out,
    "jagged": jagged,
    "coo": lambda x, w: torch.autograd.grad((x[0].to_sparse() @ w.requires_grad_()).sum(), w),
}
if torch.backends.mkldnn.is_available():
    USES["mkldnn"] = lambda x, w: functional.linear(x.cpu().to_mkldnn(), w.cpu()).to_dense()


def results():
    torch.manual_seed(0)
    torch.compiler.reset()
    return json.dumps({name: repr(use(data((2, 3, 4)), data((4, 4)))) for name, use in USES.items()})


if __name__ == "__main__":
    print(results())
    cpp_executor.load(patience=600)
    with flag_gems.use_gems(exclude=["coalesce"], strict=True):
        print(results())
    print(results())  # the C++ executor's entries stay after a context
