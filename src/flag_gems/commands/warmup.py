"""Fills the kernel cache with the C++ executor and the kernels that most models need, as for a container image."""

import itertools
import sys

import torch
import triton
from tqdm import tqdm

from ..dispatch.contexts import use_gems
from ..fused import gather_reduce
from ..modules import EmbeddingBagCollection
from ..optim import Adagrad
from ..runtime import cpp_executor, device
from ..sample_calls import calls_of
from ..samples import Shape, as_matrix

COMMON = [
    *("gather", "gather_backward", "scatter_", "scatter_add_", "scatter_reduce_", "index", "_index_put_impl_"),
    *("index_select", "index_add_", "embedding", "embedding_backward", "gather_reduce"),
    *("_embedding_bag", "_embedding_bag_dense_backward", "embedding_bag_collection"),
]
DTYPES = [torch.float32] if device.INTERPRETED else [torch.float32, torch.bfloat16, torch.float16]
# Lengths compile nothing, but vectors, and small and large sets of rows, take different kernels.
SHAPES: list[Shape] = [(8, 4)] if device.INTERPRETED else [(8192,), (2048, 128), (1 << 19, 128)]
PATIENCE = 600


def main() -> int:
    if device.switched_off() or (device.GPU_COUNT and device.why_off()):
        print(f"There is nothing to warm up: {device.why_off()}.", file=sys.stderr)
        return 1
    jobs = [] if device.why_off() else list(itertools.product(COMMON, DTYPES, SHAPES))
    with tqdm(total=1 + len(jobs), desc="C++ executor", unit="job") as progress:
        has_failed = cpp_executor.is_wanted() and not cpp_executor.load(PATIENCE)
        progress.update()
        for name, dtype, shape in jobs:
            progress.set_description(name)
            with use_gems(strict=True):
                _run(name, dtype, shape)
            progress.update()
    cpp_executor.warn_of_failure()
    if not device.GPU_COUNT:
        print("No kernel was compiled, because that takes a GPU of the kind that will run them.")
    print(f"The cache is at {triton.knobs.cache.dir}. Set TRITON_CACHE_DIR to that folder when you run your program.")
    return int(has_failed)


def _run(name: str, dtype: torch.dtype, shape: Shape) -> None:
    if name == "embedding_bag_collection":
        _train_tables(dtype, shape)
    elif name == "gather_reduce":
        _reduce_edges(dtype, shape)
    else:
        for call in calls_of(name, shape, dtype):
            call.run()


def _train_tables(dtype: torch.dtype, shape: Shape) -> None:
    rows, width = as_matrix(shape)
    tables = EmbeddingBagCollection([(rows, width)], "sum", device=device.device, dtype=dtype)
    tables([torch.randint(rows, (rows // 8, 16), device=device.device)]).sum().backward()
    Adagrad(tables.parameters()).step()


def _reduce_edges(dtype: torch.dtype, shape: Shape) -> None:
    x = torch.ones(as_matrix(shape), dtype=dtype, device=device.device, requires_grad=True)
    src, dst = torch.randint(len(x), (2, 4 * len(x)), device=x.device)
    for weight, reduce in (None, "sum"), (None, "mean"), (x.new_ones(len(src), requires_grad=True), "sum"):
        out = gather_reduce(x, src, dst, len(x), weight, reduce)
        out.backward(torch.ones_like(out))
