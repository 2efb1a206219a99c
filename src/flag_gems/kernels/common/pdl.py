"""Programmatic dependent launch (PDL): a launch starts while the one before it runs, which hides its latency."""

import triton
import triton.language as tl


@triton.jit
def launch_dependents(USE_PDL: tl.constexpr) -> None:
    if USE_PDL:  # pragma: no cover - PTX
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def wait_for_primary(USE_PDL: tl.constexpr) -> None:
    """Until it has ended, and all that it wrote can be read."""
    if USE_PDL:  # pragma: no cover - PTX
        tl.inline_asm_elementwise("griddepcontrol.wait;", "=r,~{memory}", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def follow_primary(USE_PDL: tl.constexpr) -> None:
    """A link in a chain calls it before it touches memory. Waiting first keeps all but the next link off the SMs."""
    wait_for_primary(USE_PDL)
    launch_dependents(USE_PDL)
