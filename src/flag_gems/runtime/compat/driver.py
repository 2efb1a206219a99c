"""What executor.cpp needs to launch a compiled kernel through the CUDA driver, as Triton's own launcher would.

Has run with Triton 3.6 and 3.9. On a release that `device.py` does not know, on AMD, or for a kernel whose PTX declares
other parameters than we would pass, the Python executor launches instead.
"""

import ctypes
import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from ..device import GPU_COUNT, KNOWN_TRITON, vendor_name
from ..fallback import warn_of_slow_path
from ..plan import Int64, Plan, TmaOperand, Variant, leaves_of
from . import compiler

AVAILABLE = bool(GPU_COUNT) and KNOWN_TRITON and vendor_name == "nvidia"
SCRATCH_POINTERS = 2  # Triton ends each kernel's parameters with these, which ours have no use for
FROM_PYTHON = "it launches kernels from Python, and small calls take longer"
CUDA_FUNCTIONS = ("cuLaunchKernelEx", "cuTensorMapEncodeTiled", "cuCtxGetCurrent", "cuGetErrorString")


class TensorMap(NamedTuple):
    """What the compiler has decided about a descriptor."""

    itemsize: int
    data_type: int  # this and the next are the driver's numbers
    swizzle: int
    box_rows: int
    box_columns: int


class Kernel(NamedTuple):
    function: int
    threads: int
    shared_bytes: int
    tensor_maps: list[TensorMap]


@functools.cache
def functions() -> Any:  # pragma: no cover - needs NVIDIA's driver
    """executor.cpp's Driver, or None if one of its functions is missing."""
    try:
        cuda, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        cuda.cuDriverGetVersion(ctypes.byref(version))
        torch_cuda = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"))
        found = [*[getattr(cuda, name) for name in CUDA_FUNCTIONS], torch_cuda.aoti_torch_get_current_cuda_stream]
    except (OSError, AttributeError) as error:
        warn_of_slow_path("torch", f"{torch.__version__} with this CUDA driver ({error})", FROM_PYTHON)
        return None
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in found]
    return (ctypes.c_int64 * 6)(*addresses, version.value)


def kernels_of(plan: Plan) -> list[Kernel] | None:  # pragma: no cover - on a GPU
    """One for each launch, or None if any needs Triton's launcher."""
    kernels = list(map(_kernel, compiler.load(plan), [step.variant for step in plan.launches]))
    return None if None in kernels else kernels  # type: ignore[return-value]


@functools.cache
def _kernel(compiled: Any, variant: Variant) -> Kernel | None:  # pragma: no cover - on a GPU
    if not takes_our_parameters(compiled, variant):
        warn_of_slow_path("Triton", f"{triton.__version__}'s layout of kernel parameters", FROM_PYTHON)
        return None
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    maps = [
        TensorMap(meta["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[meta["elem_type"]], meta["swizzle"], *meta["block_size"])
        for meta in compiled.metadata.tensordesc_meta or ()
    ]
    return Kernel(compiled.function, 32 * compiled.metadata.num_warps, compiler.own_shared_bytes(compiled), maps)


def takes_our_parameters(compiled: Any, variant: Variant) -> bool:
    """Whether the PTX declares what `encoding` passes, and the launch needs nothing else."""
    metadata, expected = compiled.metadata, []
    for kind in leaves_of(variant.kinds):
        if isinstance(kind, torch.dtype):
            expected.append("pointer")
        elif type(kind) is TmaOperand:
            expected += "128 bytes", "32", "32", "64", "64"  # the map, and the matrix's shape and strides
        elif kind is int or kind is Int64 or kind is float:
            expected.append("64" if (variant.wide and kind is int) or kind is Int64 else "32")
    needs = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid")
    is_plain = metadata.num_ctas == 1 and not any(getattr(metadata, name, True) for name in needs)
    # With TRITON_STORE_BINARY_ONLY the cache has no PTX, but the binary's line information holds a copy.
    ptx = compiled.asm.get("ptx") or compiled.asm["cubin"].decode("latin-1")
    return is_plain and _declared_in(ptx) == expected + ["pointer"] * SCRATCH_POINTERS


def _declared_in(ptx: str) -> list[str]:
    def kind_of(declaration: str) -> str:
        if array := re.search(r"\.b8 \w+\[(\d+)\]", declaration):
            return f"{array[1]} bytes"
        number = re.search(r"\.[ubsf](\d+) ", declaration)
        return "pointer" if ".ptr" in declaration else number[1] if number else declaration

    return list(map(kind_of, re.findall(r"\.param [^,]*", ptx.partition(".entry")[2].partition(")")[0])))
