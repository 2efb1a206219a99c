"""Compiles a kernel once for all lengths, and side by side with the other kernels of its plan.

Has run with Triton 3.6 and 3.9, and compiled with 3.7. On a release that `device.py` does not know, only `warmup` is
used, one kernel at a time.
"""

import contextlib
import copy
import functools
import inspect
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ..device import KNOWN_TRITON, ORDINARY_SHARED_BYTES, TRITON_RELEASE, hardware, vendor_name
from ..plan import Int64, Plan, TmaOperand, Variant, is_group, regrouped

# Triton compiles anew for integers that are 1 or multiples of 16, and do_not_specialize
# does not reach into tuples. So it is shown these values, and launched with the real ones.
ANY_INT32, ANY_INT64 = 3, 2**32 + 3

OLDEST_CARD = (7, 0)  # which brought eviction policies for loads

loaded: dict[tuple[Variant, torch.device], Any] = {}


@dataclass(frozen=True)
class RawPointer:
    """As much of a tensor as Triton asks for."""

    dtype: torch.dtype
    value: int

    def data_ptr(self) -> int:
        return self.value


@functools.cache
def parameters_of(kernel: Any) -> dict[str, bool]:
    """Whether each is a constexpr."""
    return {name: item.annotation is tl.constexpr for name, item in inspect.signature(kernel.fn).parameters.items()}


def descriptor(dtype: torch.dtype, start: int, rows: int, columns: int, row_stride: int, tile: Sequence[int]) -> Any:
    return TensorDescriptor(RawPointer(dtype, start), [rows, columns], [row_stride, 1], list(tile))


def has_descriptors(variant: Variant) -> bool:
    return TmaOperand in map(type, variant.kinds)


def _examples(variant: Variant) -> list[Any]:
    def example(kind: Any) -> Any:
        if isinstance(kind, torch.dtype):
            return RawPointer(kind, 1)  # kernels state alignment themselves, where their plan has checked it
        if type(kind) is TmaOperand:
            return descriptor(kind.start, 0, 16, 16, 16, kind.tile)
        if kind is int or kind is Int64:
            return ANY_INT64 if variant.wide or kind is Int64 else ANY_INT32
        return regrouped(kind, map(example, kind)) if is_group(kind) else 0.5 if kind is float else kind

    return list(map(example, variant.kinds))


def compile_variant(variant: Variant) -> Any:
    """For Triton's active target, without running it."""
    options: dict[str, Any] = {"num_warps": variant.num_warps}
    if triton.runtime.driver.active.get_current_target().backend == "cuda":
        options |= {"maxnreg": variant.maxnreg, "launch_pdl": variant.launch_pdl}
    if variant.num_stages:
        options["num_stages"] = variant.num_stages
    # Device asserts need debug; the overflow checks that come with it cost time.
    options |= {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": True}
    return variant.kernel.warmup(*_examples(variant), grid=(1,), **options)


def is_build_failure(error: Exception) -> bool:
    """Whether `kernel[grid](...)` raised it before the launch itself."""
    callers = {
        (frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_tb(error.__traceback__)
    }
    launcher = f"triton.backends.{vendor_name}.driver", "__call__"
    return ("triton.runtime.jit", "run") in callers and launcher not in callers


def load(plan: Plan) -> list[Any]:  # pragma: no cover - onto a GPU
    """The compiled kernel of each launch."""
    where: Any = plan.device
    missing = list(dict.fromkeys(step.variant for step in plan.launches if (step.variant, where) not in loaded))
    # Triton would print each kernel's whole PTX before it gave up.
    if missing and vendor_name == "nvidia" and (card := torch.cuda.get_device_capability(where)) < OLDEST_CARD:
        raise RuntimeError("this card is sm_{}{}, and the oldest that will do is sm_{}{}".format(*card, *OLDEST_CARD))
    if KNOWN_TRITON and missing:
        _fill_tritons_caches(missing, where)
    for variant in missing:
        with torch.cuda.device(where):
            compiled = compile_variant(variant)
            if KNOWN_TRITON:
                compiled._init_handles()
            else:
                compiled[1, 1, 1]  # asking for a launcher loads it
        loaded[variant, where] = compiled
    kernels = []
    for step in plan.launches:
        compiled = loaded[step.variant, where]
        needs_more = step.most_extra_smem and own_shared_bytes(compiled) + step.most_extra_smem > ORDINARY_SHARED_BYTES
        kernels.append(_with_all_shared_memory(compiled, where) if needs_more else compiled)
    return kernels


def own_shared_bytes(compiled: Any) -> int:
    """What Triton uses. A launch's extra shared memory lies behind it."""
    return (compiled.packed_metadata[2] + 15) // 16 * 16


def _fill_tritons_caches(variants: list[Variant], where: torch.device) -> None:  # pragma: no cover - for a GPU
    """Whatever fails here fails again when its kernel is loaded."""
    from triton.runtime.cache import triton_key

    builds_launchers = TRITON_RELEASE == (3, 6) and vendor_name == "nvidia"

    def compile_there(variant: Variant) -> None:
        with torch.cuda.device(where):
            compile_variant(variant)

    # A process that is ending starts no threads.
    with contextlib.suppress(RuntimeError), ThreadPoolExecutor() as pool:
        # Before its first compilation, Triton reads all of itself and builds its driver.
        starting = [pool.submit(triton_key), pool.submit(lambda: triton.runtime.driver.active)]
        for variant in variants:
            if builds_launchers and not has_descriptors(variant):
                pool.submit(_build_launcher, signature_of(variant))
        wait(starting)
        for variant in variants:
            pool.submit(compile_there, variant)


def _build_launcher(signature: dict[str, Any]) -> None:  # pragma: no cover - links with CUDA
    """It is C, and takes as long to build as a small kernel."""
    from triton.backends.nvidia import driver

    source, paths = driver.make_launcher({}, signature, None), (driver.library_dirs(), driver.include_dirs)
    driver.compile_module_from_src(source, "__triton_launcher", *paths, driver.libraries)


def signature_of(variant: Variant) -> dict[str, Any]:
    """As Triton will see it, for a kernel without descriptors."""
    parameters = zip(parameters_of(variant.kernel).items(), _examples(variant), strict=True)
    return {name: "constexpr" if fixed else triton.runtime.jit.mangle_type(item) for (name, fixed), item in parameters}


@functools.cache
def _with_all_shared_memory(compiled: Any, where: torch.device) -> Any:  # pragma: no cover - onto a GPU
    second = copy.copy(compiled)
    second.module = None
    second.metadata = compiled.metadata._replace(shared=hardware(where).smem_bytes)
    with torch.cuda.device(where):
        second._init_handles()
    return second
