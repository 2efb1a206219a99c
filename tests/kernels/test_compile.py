"""What the compiler makes of the kernels, and how often it is asked."""

import json
import re

import pytest
import torch

import flag_gems
from flag_gems.kernels.common import tiling
from flag_gems.runtime import tracing
from flag_gems.runtime.compat import cuda, launcher

from ..accuracy_utils import (
    DEVICE,
    ROOT,
    UNMEASURED,
    assert_like_native,
    aten,
    data,
    gems_assert_equal,
    indices,
    run_python,
)
from ..blocks import blocks
from ..conftest import ALL_SAMPLES, forget_plans
from ..markers import for_every_operator

TARGETS = "sm_80", "sm_90", "gfx942"


def compile_for(*arguments):
    no_gpu = {"TRITON_INTERPRET": None, "CUDA_VISIBLE_DEVICES": ""}
    done = run_python("-m", "tests.kernels.compile_kernels", *arguments, **no_gpu, **UNMEASURED)
    found = json.loads(done.stdout.splitlines()[-1])
    misnamed = [name for name in found["kernels"] if not re.fullmatch(r"gems_\w+_kernel", name)]
    assert not misnamed, "users find our kernels in a profile as gems_<what it does>_kernel"
    return found


@pytest.mark.parametrize("target", TARGETS)
@for_every_operator
def test_the_samples_compile(target, chosen_operators):
    assert compile_for(target, "bfloat16", "--wide", "--operators", *chosen_operators)["kernels"]


@pytest.mark.long
@pytest.mark.parametrize("target", ["sm_70", "sm_75", *TARGETS])
def test_every_kernel_compiles(target):
    """For a T4, sm_75, that includes a layer with a bias and large fp16 blocks, which must fit its shared memory."""
    in_ci = ["bfloat16"]  # which has the most kernels and special cases
    in_ci += ["float32", "int8", "bool", "--wide", "--most=3"] if target == "sm_90" else ["--most=1"]
    found = compile_for(target, *(["--wide"] if ALL_SAMPLES and target in TARGETS else in_ci))
    need_smem = "radix_sort.py", "reuse.py", "key_scan.py", "private_sums.py"
    nvidia_only = need_smem if target == "gfx942" else ()
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py") if path.name not in nvidia_only)
    kernels = sorted(re.findall(r"(?m)^def (gems_\w+)\(", source))
    assert found["kernels"] == kernels
    if target == "sm_90":  # a lost alignment hint changes no result, only the speed
        atomics = r"(atom|red)\.global.*v4\.f32", r"(atom|red)\.global.*(v2\.bf16|bf16x2)"
        for wanted in (
            r"ld\.global.*\.v4",
            *atomics,
            r"cp\.async\.cg",
            r"cp\.async\.bulk",
            r"wgmma\.mma_async.*m64n16k16",
        ):
            assert any(re.match(wanted, instruction) for instruction in found["instructions"]), wanted


# Each takes a (40, 24) table, n indices below 24, and (n, 24) values.
BY_LENGTH = {
    "gather": lambda x, i, s: x.gather(1, i.expand(40, -1).contiguous()),
    "gather rows": lambda x, i, s: x.gather(0, i[:, None].expand_as(s)),
    "gather_backward": lambda x, i, s: aten.gather_backward(s.t(), x, 1, i.expand(24, -1), False),
    "scatter": lambda x, i, s: x[0].scatter_(0, i, 1.0),
    "scatter_add": lambda x, i, s: x.scatter_add_(0, i[:, None].expand_as(s), s),
    "index": lambda x, i, s: x[i],
    "index_put": lambda x, i, s: x.index_put_((i,), s, accumulate=True),
    "index_add": lambda x, i, s: x.index_add_(0, i, s),
    "index_reduce": lambda x, i, s: x.index_reduce_(0, i, s, "mean", include_self=False),
    "take": lambda x, i, s: x.t().take(i),
    "embedding_backward": lambda x, i, s: aten.embedding_dense_backward(s, i, 40, 3, False),
}


@pytest.mark.parametrize("name", BY_LENGTH)
def test_a_new_length_needs_no_new_kernel(name, launches, replan):
    replan.setattr(tiling, "SMALL", 4096)  # the interpreter has so few SMs that these calls would count as large
    variants = []
    for length in (1, 2, 15, 16, 17, 24, 64, 100):
        with flag_gems.use_gems(strict=True):
            BY_LENGTH[name](data((40, 24)), indices(24, (length,)), data((length, 24)))
        variants.append(len({call.variant for call in launches}))
    assert variants[0] == variants[-1] > 0
    if name != "index_reduce":  # a mean resets, adds and counts with one kernel
        assert variants[-1] == len(set(launches.kernels))


@pytest.mark.parametrize("name", BY_LENGTH)
def test_64_bit_offsets(name, launches, replan):
    replan.setattr(tracing, "INT32_LIMIT", 0)
    assert_like_native(BY_LENGTH[name], data((40, 24)), indices(24, (70,)), data((70, 24)))
    assert all(call.variant.wide for call in launches)


@pytest.mark.gpu
@pytest.mark.parametrize(("setting", "value"), [("KNOWN_TRITON", False), ("GPU_COUNT", 2)])
@pytest.mark.usefixtures("in_python")
def test_the_other_ways_to_launch(setting, value, replan):
    sparse, dense = blocks((64, 64), (64, 64), torch.float16, share=1), data((64, 2**14), torch.float16)
    x, index = torch.ones(9, device="cuda:0"), torch.zeros(5, dtype=torch.int64, device="cuda:0")
    with flag_gems.use_gems(strict=True):
        x.gather(0, index), sparse @ dense  # Triton cannot load them while it is told of a GPU that isn't there
        forget_plans()
        replan.setattr(launcher, setting, value)
        if setting == "GPU_COUNT":
            replan.setattr(cuda, "current_device", lambda: 1)
        found, product = x.gather(0, index), sparse @ dense
    replan.undo()
    assert found.tolist() == [1] * 5
    gems_assert_equal(product, sparse.to_dense() @ dense)


@pytest.mark.skipif(DEVICE != "cuda" or torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", BY_LENGTH)
def test_tensors_on_a_gpu_that_is_not_current(name):
    arguments = data((40, 24)), indices(24, (70,)), data((70, 24))
    result = assert_like_native(BY_LENGTH[name], *[tensor.to("cuda:1") for tensor in arguments])
    assert (result.device.index, torch.cuda.current_device()) == (1, 0)


@pytest.mark.gpu
def test_kernels_run_on_the_current_stream():
    x, index, stream = torch.zeros(9, device=DEVICE), indices(9, (5,)), torch.cuda.Stream()
    with flag_gems.use_gems(strict=True):
        x.gather(0, index)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            found = x.fill_(1).gather(0, index)
    stream.synchronize()
    gems_assert_equal(found, torch.ones(5))
