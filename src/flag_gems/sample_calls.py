"""Turns the table of samples into calls of aten's overloads."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import samples
from .runtime.compat import dispatcher
from .runtime.device import device


class Call(NamedTuple):
    overload: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def results(self) -> tuple[Tensor, ...]:
        found = self.overload(*self.args, **self.kwargs)
        return found if isinstance(found, tuple) else (found,)

    def run(self) -> Tensor:
        """The first result. PyTorch's further ones depend on the device."""
        return self.results()[0]

    @property
    def tensors(self) -> list[Tensor]:
        found: list[Tensor] = []
        self.map(found.append)
        return found

    def map(self, change: Callable[[Tensor], Any]) -> "Call":
        def changed(item: Any) -> Any:
            if isinstance(item, list):
                return [changed(member) for member in item]
            return change(item) if isinstance(item, Tensor) else item

        args = tuple(map(changed, self.args))
        return Call(self.overload, args, {name: changed(item) for name, item in self.kwargs.items()})

    def for_native(self) -> "Call":
        """On copies. PyTorch lacks most block-sparse products, so it gets the same matrix with the zeros left in."""
        return self.map(lambda tensor: tensor.to_dense().clone())


def entry_of(name: str) -> samples.Entry:
    entry = f"{name.strip('_')}_inputs"
    if not hasattr(samples, entry):
        raise LookupError(f"{name} has no samples: add `{entry}` to {samples.__file__}")
    return getattr(samples, entry)


def traits_of(name: str) -> samples.Traits:
    return getattr(entry_of(name), "traits", samples.Traits())


def agrees(name: str, found: Tensor, expected: Tensor) -> bool:
    """Whether a result of this operator is within its tolerance of PyTorch's."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if not (expected.is_floating_point() and expected.numel()):
        return torch.equal(found, expected)
    largest = expected.detach().nan_to_num(0, 0, 0).abs().max().item()
    allowed = traits_of(name).tolerance * torch.finfo(expected.dtype).eps * largest
    return torch.allclose(found, expected, rtol=0, atol=allowed, equal_nan=True)


def calls_of(name: str, shape: samples.Shape, dtype: torch.dtype | None = None) -> Iterator[Call]:
    for sample in entry_of(name)(shape, dtype or traits_of(name).dtypes[0], device):
        args, kwargs = (sample[:-1], sample[-1]) if isinstance(sample[-1], dict) else (sample, {})
        yield Call(dispatcher.overload_for(name, args, kwargs) or getattr(torch.ops.aten, name), args, kwargs)


def call_of(overload_name: str, shape: samples.Shape, dtype: torch.dtype | None = None) -> Call:
    """The first sample that reaches an overload, such as "gather.out"."""
    name, overload = overload_name.partition(".")[0], dispatcher.overload_named(overload_name)
    outs = dispatcher.out_names(overload)
    for call in calls_of(name, shape, dtype):
        if dispatcher.overload_for(name, call.args, call.kwargs | dict.fromkeys(outs, torch.empty(0))) is overload:
            results = map(torch.zeros_like, call.for_native().results()) if outs else ()
            return Call(overload, call.args, call.kwargs | dict(zip(outs, results, strict=True)))
    raise LookupError(f"no sample of `{entry_of(name).__name__}` in {samples.__file__} reaches {overload_name}")
