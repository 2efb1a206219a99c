"""Where the kernels run: a GPU, Triton's interpreter, or nowhere."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton

from .c_compiler import why_triton_cannot_start

INTERPRETED: bool = bool(triton.knobs.runtime.interpret)
# Unlike is_available(), this leaves CUDA uninitialised, so the importer can still fork.
GPU_COUNT: int = 0 if INTERPRETED else torch.cuda.device_count()

device: str = "cuda" if GPU_COUNT else "cpu"
vendor_name: str = "amd" if torch.version.hip else "nvidia"
# Programs written for upstream read these.
name = device
support_fp64 = support_bf16 = support_int64 = True

TRITON_RELEASE = tuple(int(part) for part in triton.__version__.split(".")[:2])
# The releases whose private launcher we know. Others get Triton's public launch, and no `smem`.
KNOWN_TRITON = (3, 6) <= TRITON_RELEASE <= (3, 9)
HAS_SMEM = KNOWN_TRITON and vendor_name == "nvidia"
TRITONS_OWN_SHARED_BYTES = 2048
# A kernel must ask for more shared memory than this when it is loaded, and then gives up most of its L1 cache.
ORDINARY_SHARED_BYTES = 48 * 1024

_DISABLE = triton.knobs.env_str("FLAG_GEMS_DISABLE", "")  # each context asks, and `os.environ` is ten times as slow


def switched_off() -> bool:
    """Whether FLAG_GEMS_DISABLE asks for PyTorch's kernels everywhere."""
    return _DISABLE.get().strip().lower() in ("1", "true", "yes", "on")


def why_unavailable() -> str | None:
    """Why no kernel can run in this process, or None if they can."""
    if INTERPRETED or GPU_COUNT:
        return None if INTERPRETED else why_triton_cannot_start()
    cause = "PyTorch finds no GPU" if torch.backends.cuda.is_built() else "this PyTorch is built without GPU support"
    return f"{cause}, and TRITON_INTERPRET=1 was not set before flag_gems was imported"


def why_off() -> str | None:
    return "FLAG_GEMS_DISABLE is set" if switched_off() else why_unavailable()


@dataclass(frozen=True)
class Hardware:
    """The facts about a device from which tile sizes and strategies follow."""

    sms: int
    cache_bytes: int
    smem_bytes: int  # what a program may ask of `smem`; 0 where that is unavailable
    has_ptx: bool = False
    shared_bytes: int = 48 << 10  # what Triton may use for one program
    warp_size: int = 32
    is_hopper: bool = False  # later cards have TMA and PDL too, but are untried
    has_tf32: bool = False
    has_vector_atomics: bool = True  # before sm_90, a float's atomic takes 4 bytes, and one of bf16 is a swap loop

    @property
    def has_pdl(self) -> bool:
        return self.is_hopper and self.has_ptx


# Programs run one after another in the interpreter, so ask for few of them.
INTERPRETER = Hardware(sms=2, cache_bytes=1 << 20, smem_bytes=0)


def hardware(where: torch.device) -> Hardware:
    return INTERPRETER if where.type == "cpu" else _card(where)


@functools.cache
def _card(where: torch.device) -> Hardware:  # pragma: no cover - asks a GPU
    card: Any = torch.cuda.get_device_properties(where)
    is_nvidia = vendor_name == "nvidia"
    shared = card.shared_memory_per_block_optin if is_nvidia else card.shared_memory_per_block
    smem_bytes = shared - TRITONS_OWN_SHARED_BYTES if HAS_SMEM else 0
    sizes = card.multi_processor_count, card.L2_cache_size, smem_bytes
    older = triton.knobs.runtime.override_arch  # with "sm80", a newer card runs the code of an A100
    major = 0 if not is_nvidia else int(older.removeprefix("sm")) // 10 if older else card.major
    features = {"is_hopper": major == 9, "has_tf32": major >= 8, "has_vector_atomics": major >= 9}
    return Hardware(*sizes, is_nvidia, shared, card.warp_size, **features)
