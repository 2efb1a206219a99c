"""A call to time, the check of its result, and random inputs for it."""

import functools
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

import flag_gems
from flag_gems.dispatch.state import is_open

from . import timers

TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


@dataclass
class Case:
    function: Callable[..., torch.Tensor]
    args: tuple
    out_grad: torch.Tensor | None = None  # if given, `backward` is timed, to the first argument
    moved_bytes: int = 0  # each input read once and each output written once
    rival: "Case | None" = None  # what a user could write instead, timed natively
    note: str = ""
    flops: int = 0
    stand_in: "Case | None" = None  # what is timed as native, where native raises
    shows_memory: bool = False
    forms: dict[str, "Case"] = field(default_factory=dict)  # further rivals, each by the name of its column
    series: "Series | None" = None  # if given, it is timed in place of `args`

    def prepare(self, dtype=None):
        """Returns the call to time, on fresh copies of the floating-point inputs."""
        args = [_fresh(arg, dtype) for arg in self.args]
        if self.out_grad is None:
            return functools.partial(self.function, *args)
        out, out_grad = self.function(args[0].requires_grad_(), *args[1:]), _fresh(self.out_grad, dtype)

        def backward():
            out.backward(out_grad, retain_graph=True)
            return args[0].grad

        return backward

    def time(self, mode, warmup_ms, measure_ms):
        """Milliseconds of a call, in one round."""
        if self.series:
            return self.series.time(self.function)
        return getattr(timers, mode)(self.prepare, warmup_ms, measure_ms)

    def check(self, dtype):
        """We may be twice as far from float64 as native is."""
        exact = self.prepare(torch.float64)()
        allowed = max(2 * relative_error((self.stand_in or self).prepare()(), exact), TOLERANCE[dtype])
        assert relative_error(self.run_on_our_kernels(), exact) <= allowed, f"wrong result for {self.detail}"

    def run_on_our_kernels(self):
        with flag_gems.use_gems(strict=True) as gems:
            result = self.prepare()()
        assert gems.report(), f"{self.detail} reaches no operator of ours"
        return result

    @property
    def detail(self):
        return f"{[arg.shape if isinstance(arg, torch.Tensor) else arg for arg in self.args]} {self.note}".rstrip()


class Series:
    """Arguments whose lengths never repeat. Native and our kernels each go through the same lengths once."""

    def __init__(self, arguments_of, lengths, calls_a_round):
        self._arguments_of, self._calls = arguments_of, calls_a_round
        self._lengths = random.Random(0).sample(lengths, len(lengths))
        self._left = {}

    def time(self, function):
        if is_open() not in self._left:  # a first round compiles, and is not counted
            self._left[is_open()] = iter(self._lengths)
            self.time(function)
        lengths = list(itertools.islice(self._left[is_open()], 1 + self._calls))
        assert len(lengths) > self._calls, "the series has too few lengths for its rounds"
        return timers.each_once([functools.partial(function, *self._arguments_of(length)) for length in lengths])


def relative_error(result, reference):
    return float((result.double() - reference.double()).norm() / reference.double().norm())


def _fresh(arg, dtype):
    """A reference in another dtype is computed densely."""
    if not (isinstance(arg, torch.Tensor) and arg.is_floating_point()):
        return arg
    return arg.to_dense().to(dtype, copy=True) if dtype else arg.clone()


def randn(*shape, dtype):
    return torch.randn(shape, dtype=dtype, device=flag_gems.device)


def randint(bound, *shape):
    return torch.randint(bound, shape, device=flag_gems.device)


def zipf(bound, count):
    """Indices whose frequencies fall as those of words do."""
    ranks = (bound ** torch.rand(count, device=flag_gems.device, dtype=torch.float64)).long() - 1
    return torch.randperm(bound, device=flag_gems.device)[ranks]
