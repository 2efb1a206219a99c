"""Programmatic dependent launch (PDL): a launch starts while the one before it runs, which hides its latency."""

from typing import Any

import torch
import triton
import triton.language as tl

from ...runtime.device import hardware


def chained(where: torch.device) -> dict[str, Any]:
    """The launch arguments of a kernel that calls `follow_primary` before it touches memory."""
    return dict.fromkeys(("launch_pdl", "USE_PDL"), hardware(where).has_pdl)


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
    """For a link in a chain of launches. Waiting first keeps all but the next link off the SMs."""
    wait_for_primary(USE_PDL)
    launch_dependents(USE_PDL)
