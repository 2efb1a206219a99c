"""What kernels run on: the device, plans, their tracing, and the two executors.

Only `torch_device_fn`, and the attributes of `device` that upstream's has, are public.
"""

import contextlib
from types import SimpleNamespace
from typing import Any

import torch

from . import device

_cpu = SimpleNamespace(**vars(torch.cpu) | {"device": contextlib.nullcontext})
torch_device_fn: Any = torch.cuda if device.GPU_COUNT else _cpu

if device.INTERPRETED:
    from .compat.interpreter import repair_kernels_of

    repair_kernels_of("flag_gems")
