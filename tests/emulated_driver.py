"""Stands between executor.cpp and the CUDA driver. It reads each launch back, and without a GPU interprets it."""

import ctypes
import itertools
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_uint, c_void_p
from typing import Any, NamedTuple

import torch

from flag_gems.runtime.compat import compiler, dispatcher, driver, interpreter
from flag_gems.runtime.device import INTERPRETED
from flag_gems.runtime.plan import Int64, TmaOperand, Variant, is_group

Words = POINTER(c_int64)


class Config(ctypes.Structure):
    _fields_ = (
        *[("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint)],
        *[("stream", c_void_p), ("attributes", POINTER(c_int)), ("count", c_uint)],
    )


LaunchFunction = CFUNCTYPE(c_int, POINTER(Config), c_void_p, POINTER(Words), c_void_p)
EncodeFunction = CFUNCTYPE(c_int, Words, c_int, c_uint, c_int64, Words, Words, POINTER(c_uint), c_void_p, *[c_int] * 4)


class Launched(NamedTuple):
    variant: Variant
    programs: int
    extra_smem: int
    arguments: dict[str, Any]

    @classmethod
    def of(cls, variant, programs, extra_smem, *values):
        return cls(
            variant, programs, extra_smem, dict(zip(compiler.parameters_of(variant.kernel), values, strict=True))
        )


def _read(kind, variant, parameters):
    if is_group(kind):
        return tuple(_read(item, variant, parameters) for item in kind)
    if type(kind) is TmaOperand:
        encoded, *matrix, one = (next(parameters), *[next(parameters)[0] for _ in range(4)])
        if INTERPRETED:
            assert (encoded[4:9], one) == ([*matrix[:2], matrix[2] * kind.start.itemsize, *kind.tile], 1)
        return compiler.descriptor(kind.start, encoded[3] if INTERPRETED else 0, *matrix, kind.tile)
    if kind is float:
        return ctypes.cast(next(parameters), POINTER(ctypes.c_float))[0]
    if kind is int and not variant.wide:
        return ctypes.cast(next(parameters), POINTER(c_int))[0]
    return next(parameters)[0] if kind in (int, Int64) or isinstance(kind, torch.dtype) else kind


def _encode(words, data_type, rank, start, shape, strides, box, *_):
    for place, word in enumerate((start, shape[1], shape[0], strides[0], box[1], box[0]), 3):
        words[place] = word
    return 0


def _has_context(context):
    context[0] = 1
    return 0


class Driver:
    """`seen` hears of each launch."""

    def __init__(self, seen=lambda launched: None):
        self._seen, self._known, self._error = seen, [None], b""
        if INTERPRETED:
            self._addresses, self._kernels_of = [0] * 6, self._absent_kernels
            self._callbacks = {
                1: EncodeFunction(_encode),
                2: CFUNCTYPE(c_int, Words)(_has_context),
                3: CFUNCTYPE(c_int, c_int, POINTER(c_char_p))(self._describe_error),
                4: CFUNCTYPE(c_int, c_int, c_void_p)(lambda device, stream: 0),
            }
        else:
            self._addresses, self._kernels_of, self._callbacks = list(driver.functions()), driver.kernels_of, {}
            self._real_launch = LaunchFunction(self._addresses[0])
        self._callbacks[0] = LaunchFunction(self._launch)
        for place, callback in self._callbacks.items():
            self._addresses[place] = ctypes.cast(callback, c_void_p).value

    def install(self, setattr):
        dispatcher.hide_from_compile(Driver._launch)
        functions = (c_int64 * 6)(*self._addresses)
        setattr(driver, "AVAILABLE", True)
        setattr(driver, "functions", lambda: functions)
        setattr(driver, "kernels_of", self._numbered_kernels)

    @staticmethod
    def _absent_kernels(plan):
        def maps(variant):
            return [driver.TensorMap(k.start.itemsize, 0, 0, *k.tile) for k in variant.kinds if type(k) is TmaOperand]

        return [driver.Kernel(0, 32 * step.variant.num_warps, 0, maps(step.variant)) for step in plan.launches]

    def _numbered_kernels(self, plan):
        kernels, first = self._kernels_of(plan), len(self._known)
        self._known += zip([step.variant for step in plan.launches], kernels, strict=True)
        return [kernel._replace(function=number) for number, kernel in enumerate(kernels, first)]

    def _launch(self, config, number, parameters, extra):
        try:
            variant, kernel = self._known[number]
            assert (config[0].block[0], config[0].count) == (32 * variant.num_warps, variant.launch_pdl)
            values = _read(variant.kinds, variant, map(parameters.__getitem__, itertools.count()))
            call = variant, config[0].grid[0], config[0].shared_bytes - kernel.shared_bytes, *values
            self._seen(Launched.of(*call))
            if not INTERPRETED:
                return self._real_launch(config, kernel.function, parameters, extra)
            interpreter.interpret(*call)
        except Exception as error:  # none can pass through C
            self._error = repr(error).encode()
            return 1
        return 0

    def _describe_error(self, error, text):
        text[0] = self._error
        return 0
