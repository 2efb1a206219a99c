"""Flags, markers and fixtures. With no GPU, the tests run in Triton's interpreter."""

import dataclasses
import gc
import os
import random
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.device_count():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from triton.runtime import KernelInterface

import flag_gems
from flag_gems.dispatch.inspection import forget_plans
from flag_gems.fused import _thresholds
from flag_gems.kernels.bsr import block_product
from flag_gems.ops._common import advanced, checks
from flag_gems.patches import _torch_geometric
from flag_gems.runtime import cpp_executor, device, executor
from flag_gems.runtime.compat import driver
from flag_gems.runtime.plan import Variant

from . import markers, quick_interpreter
from .emulated_driver import Driver, Launched

ON_GPU = flag_gems.device == "cuda"
TO_CPU = False
QUICK_MODE = not ON_GPU
ALL_SAMPLES = ON_GPU

CPP_EXECUTOR = cpp_executor.load(patience=600)  # so that no test depends on when the build ends
if not ON_GPU:  # plans then run in executor.cpp, as they do on a GPU
    Driver().install(setattr)
if device.INTERPRETED and device.TRITON_RELEASE <= (3, 7):
    quick_interpreter.remember_types()
    quick_interpreter.skip_needless_promotions()
    quick_interpreter.hide_builtins_from_coverage()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--ref", default=flag_gems.device, choices=["cpu", "cuda"], help="where references are computed")
    parser.addoption("--quick", action="store_true", help="small shapes only; always so in the interpreter")
    parser.addoption("--mode", default="normal", choices=["normal", "quick"], help="the earlier spelling of --quick")
    parser.addoption("--all-samples", action="store_true", help="all samples, dtypes and exports; always so on a GPU")


def pytest_configure(config):
    global TO_CPU, QUICK_MODE, ALL_SAMPLES
    ALL_SAMPLES |= config.getoption("--all-samples")
    TO_CPU = config.getoption("--ref") == "cpu"
    QUICK_MODE |= config.getoption("--quick") or config.getoption("--mode") == "quick"
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "sanitize: small tests that between them launch every kernel")
    config.addinivalue_line("markers", "long: takes so long that it should start first")
    config.pluginmanager.register(markers)


def pytest_collection_modifyitems(items):
    """Other workers can then take the short tests, and all end together."""
    items.sort(key=lambda item: not item.get_closest_marker("long"))


def pytest_collection_finish():
    """The collector would otherwise walk all of torch, again and again, behind the interpreter's small objects."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
    random.seed(0)


@pytest.fixture(autouse=True)
def _pytorchs_own_index_select():
    """PyTorch Geometric, once a test has imported it, has put a function of its own in its place."""
    torch.index_select = torch._C._VariableFunctions.index_select


@pytest.fixture
def unmeasured():
    """For long tests that reach no line of their own, where coverage would only cost time."""
    tracer = sys.gettrace()
    sys.settrace(None)
    yield
    sys.settrace(tracer)


@pytest.fixture
def replan(monkeypatch):
    """A monkeypatch whose changes reach the plans of this test, and of no other."""
    forget_plans()
    yield monkeypatch
    forget_plans()


@pytest.fixture
def any_size_is_fused(monkeypatch):
    """On a GPU too. The adapter of PyTorch Geometric remembers the thresholds."""

    def forget():
        if "torch_geometric" in sys.modules and (found := adapter()):
            found.selections._outlook.cache_clear()

    adapter = _torch_geometric._adapter
    monkeypatch.setattr(_thresholds, "INTERPRETED", True)
    forget()
    yield
    forget()


@pytest.fixture
def with_card(replan):
    """Changes what block products know of the card. TF32 is allowed."""
    torch.set_float32_matmul_precision("high")
    card = device.hardware(torch.empty(0, device=flag_gems.device).device)
    yield lambda **facts: replan.setattr(block_product, "hardware", lambda _: dataclasses.replace(card, **facts))
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def in_python(replan):
    """Leaves every plan to the Python executor, through which the interpreter's exceptions keep their type."""
    replan.setattr(driver, "AVAILABLE", False)


@pytest.fixture(params=["C++", "python"])
def either_executor(request, replan):
    if request.param == "python":
        request.getfixturevalue("in_python")


@pytest.fixture
def gpu_rules(replan):
    """Where native's kernels differ by device, the operators follow the GPU's, in the interpreter too."""
    for module in (checks, advanced, sys.modules["flag_gems.ops.embedding_bag"]):
        replan.setattr(module, "is_gpu", lambda _: True)


@pytest.fixture
def with_smem(replan):
    """Lets the interpreter run the kernels that use shared memory. A GPU needs no help."""
    if not ON_GPU:
        from . import emulated_smem

        emulated_smem.install(replan)


class Launches(list):
    @property
    def kernels(self):
        return [call.variant.kernel.__name__ for call in self]

    @property
    def checks_the_order(self):
        """Whether a sort looked first if its keys were sorted already."""
        keyed = [call for call in self if call.variant.kernel.__name__ == "gems_sort_keys_kernel"]
        return any(call.arguments["order"] is not None for call in keyed)


@pytest.fixture
def launches(replan):
    """Every kernel launch in this test, plain or by either executor."""
    seen, launchers_of = Launches(), executor.launchers_of

    def spy(variant, start):
        return lambda *values: (seen.append(Launched.of(variant, *values)), start(*values))

    def spies_of(plan):
        return [spy(step.variant, start) for step, start in zip(plan.launches, launchers_of(plan), strict=True)]

    def plain_spy(kernel, grid, start=KernelInterface.__getitem__):
        seen.append(Launched(Variant(kernel, *[None] * 6), grid, 0, {}))
        return start(kernel, grid)

    replan.setattr(executor, "launchers_of", spies_of)
    replan.setattr(KernelInterface, "__getitem__", plain_spy)
    if driver.AVAILABLE:
        Driver(seen.append).install(replan.setattr)
    return seen
