"""Compiles what a range of calls would launch, for a target and dtypes. It needs no GPU.

Compiling and interpreting cannot share a process, so test_compile.py runs this in a fresh one.
"""

import argparse
import collections
import contextlib
import functools
import json
import math
import re
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from flag_gems import optim
from flag_gems import registry as ops
from flag_gems.dispatch import state
from flag_gems.kernels.scatter import update
from flag_gems.modules import EmbeddingBagCollection
from flag_gems.ops import experts
from flag_gems.ops.graph import attention, edges
from flag_gems.ops.scatter_reduce_backward import shared_gradients
from flag_gems.ops.sparse import csr_products
from flag_gems.ops.sparse.sampled_blocks import sampled_blocks
from flag_gems.runtime import device, executor
from flag_gems.runtime.compat import compiler, cuda, driver
from flag_gems.runtime.plan import leaves_of
from flag_gems.sample_calls import calls_of, traits_of

TARGETS = {
    "sm_70": GPUTarget("cuda", 70, 32),
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
SHARED_BYTES = {"sm_70": 96 << 10, "sm_75": 64 << 10, "sm_80": 163 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}
SAMPLE_SHAPES = (1,), (6, 10), (2048, 1024)  # Triton makes an integer that is 1 a constexpr
TAKE_ALL_SHARED = "gems_scatter_add_tiles_kernel", "gems_private_sums_kernel"
WRITES_SHARED = re.compile(r"elementwise_inline_asm .*\b(st|red|atom)(\.volatile)?\.shared")


class AbsentDriver:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def call_operators(dtype):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    def index(*shape):
        return torch.empty(1, dtype=torch.int64).expand(shape)

    table, src, dense_index = empty(64, 64), empty(32, 64), torch.empty(32, 64, dtype=torch.int32)
    for where in (dense_index, index(32, 64)):
        ops.gather(table, 0, where)
        ops.scatter_add_(table, 0, where, src)
        ops.scatter_(table, 0, where, 1)
    ops.scatter_(table, 0, dense_index, src, "multiply")
    ops.gather_backward(src, table, 0, dense_index, False)
    ops.gather_backward(src[:1], table, 0, dense_index[:1], False)
    ops.gather_backward(src, empty(64, 2**16), 1, dense_index, False)
    ops.gather_backward(empty(2**20), empty(2**20), 0, index(2**20), False)
    ops.index_put_(table, [index(32)], src, True)
    ops.index_add_(empty(8), 0, index(2**20), empty(2**20), alpha=2)
    ops.index_add_(table, 0, index(32), src, alpha=2)
    ops.index_add_(empty(2**16, 8), 0, index(2**22), empty(1, 8).expand(2**22, 8))
    ops.index_copy_(table, 0, index(2**14), empty(2**14, 64))
    ops.index(table, [index(4, 1), index(5)])
    for mask in (torch.empty(64, dtype=torch.bool), torch.empty(64, 64, dtype=torch.bool)):
        ops.index_put_(table, [mask], torch.zeros(()))
    ops.scatter_reduce_(table, 0, dense_index, src, "amax")
    ops.take(table.t(), index(32))
    if dtype != torch.bool:
        ops.index_reduce_(table, 0, index(32), src, "mean")
        ops.index_reduce_(table.float(), 0, index(32), src.float(), "mean")  # 16-bit means take other kernels
        ops.scatter_reduce_(table, 0, index(32, 64).contiguous(), src, "mean")
    if dtype.is_floating_point:
        ops.embedding_dense_backward(empty(1, 64).expand(5000, 64), index(5000), 2**17, 0, True)
        ops.index_put_(empty(9, 2**20), [index(1)], empty(1, 2**20), True)
        multiply_blocks(dtype)
        pool_bags(dtype)
        reduce_edges(dtype)
        sum_sparse_rows(dtype)
        walk_segments(dtype)
        mix_experts(dtype)
    if dtype in (torch.bfloat16, torch.float32):
        train_tables(dtype)
    torch.use_deterministic_algorithms(True)
    ops.scatter_(table, 0, dense_index, src)
    ops.scatter_(table, 0, dense_index, src, "multiply")
    torch.use_deterministic_algorithms(False)
    ops.index_put_(empty(2**17, 2), [index(2**17)], empty(2), True)
    if dtype == torch.bfloat16:
        ops.index_put_(empty(9), [index(2**20)], empty(2**20), True)
        sum_without_stalls()


def sum_without_stalls():
    def add(rows, count, width, dtype=torch.float16):
        table, values = torch.empty(rows, width, dtype=dtype), torch.empty(count, width, dtype=dtype)
        ops.index_add_(table, 0, torch.empty(count, dtype=torch.int64), values)

    add(2**26, 2**20, 1), add(2**24, 2**21, 3), add(2**10, 2**14, 1)
    with mock.patch.object(update, "choose_strategy", return_value="grouped"):  # which only some cards choose
        add(99, 99, 64, torch.bfloat16)


def linear_with_a_bias(dtype):
    pattern, values = torch.empty(2, 41, dtype=torch.int64), torch.empty(41, 128, 128, dtype=dtype)
    weight = torch.sparse_bsr_tensor(*pattern, values, (5120, 5120), check_invariants=False)
    ops.linear(torch.empty(4096, 5120, dtype=dtype), weight, torch.empty(5120, dtype=dtype))


def pool_bags(dtype):
    width = 45 if dtype == torch.float32 else 64  # an odd one takes other loads
    table, indices = torch.empty(9, width, dtype=dtype), torch.empty(999, dtype=torch.int64)
    mode, scales = {torch.bfloat16: (2, None), torch.float32: (0, torch.empty(999)), torch.float64: (1, None)}[dtype]
    out, _, sizes, winners = ops._embedding_bag(table, indices, indices[:2], False, mode, False, scales)
    ops._embedding_bag_dense_backward(out, indices, indices, sizes, winners, 9, False, mode, scales)
    ops._embedding_bag_per_sample_weights_backward(out, table, indices, indices[:2], indices, 0)
    ops.index_reduce_(table, 0, indices, table[:1].expand(999, -1), "amin")


@mock.patch.multiple(state, can_run_kernels=lambda: True, is_quick_to_switch=lambda: True, is_strict=lambda: True)
def train_tables(dtype):
    widths, kind = ((48, 512), optim.RowwiseAdagrad) if dtype == torch.bfloat16 else ((7, 64), optim.SparseAdam)
    tables = EmbeddingBagCollection([(9, width) for width in widths], ["sum", "mean"], dtype=dtype)
    ids, weights = [torch.zeros(2, 999, dtype=torch.int64)] * 2, [torch.ones(2, 999, requires_grad=True), None]
    tables(ids, None, weights).sum().backward()
    kind(tables.parameters()).step()
    tables[0].weight.grad.norm()
    optim.SGD(tables.parameters(), momentum=0.9, nesterov=dtype == torch.float32).step()


def reduce_edges(dtype):
    index = torch.empty(2**15, dtype=torch.int64)
    x, weight = torch.empty(9, 4, 32, dtype=dtype), torch.empty(len(index), 4, dtype=dtype)
    by_dst = edges.sorted_edges(index, 9)
    if device.INTERPRETER.smem_bytes:
        edges.resorted_edges(index, 9, by_dst.new_empty(3, len(index)))
    ties = (x, weight, x, None) if dtype == torch.bfloat16 else (None,) * 4
    edges.reduced_edges(x, weight, index, index, by_dst, 9, "sum", *ties)
    edges.dotted_edges(x, x, index, index, by_dst, *ties)
    sparse = torch.sparse_csr_tensor(index[:10], index, weight[:, 0].contiguous(), (9, 9), check_invariants=False)
    for matrix in sparse, sparse.t():
        ops.addmm(x.flatten(1), matrix, x.flatten(1), beta=2, alpha=2)
    csr_products.sampled_dots(sparse, x.flatten(1), x.flatten(1).t(), 2, 2)
    if dtype == torch.bfloat16:  # one pattern for each batch of factors
        csr_products.sampled_dots(sparse, x.movedim(1, 0), x.movedim(0, 2), 0, 1)
    csr_products.reduced_rows(sparse, x.flatten(1), "amax", dtype == torch.float32)


def walk_segments(dtype):
    index, x = torch.empty(999, dtype=torch.int64), torch.empty(9, 4, 32, dtype=dtype)
    sort, per_edge = torch.empty(2, 999, dtype=torch.int32), torch.empty(999, 4, 32, dtype=dtype)
    keep = torch.empty(999, 4, dtype=dtype)
    forms = {
        torch.bfloat16: ((x, x, None, x[0].float(), None, per_edge, keep), (False, 0.2, None)),
        torch.float32: ((x, x, None, x[0], x[0], None, None), (False, 0.2, 9)),
        torch.float64: ((x, x, x, None, None, per_edge, None), (True, 0.2, None)),
    }
    features, form = forms[dtype]
    out, saved, _ = attention.attended(*features, index, index, sort, *form)
    attention.attention_gradients(out, saved, sort, True, *features, index, index, sort, *form)
    attention.softmax_of(keep, keep if dtype == torch.float32 else None, index, sort, 9)
    reduce = {torch.bfloat16: "max", torch.float32: "mean", torch.float64: "prod"}[dtype]
    ops._segment_reduce_backward(x, x, per_edge, reduce, offsets=index[:10], initial=2)
    ops.segment_reduce(keep[:, 0], reduce, lengths=index[:9], initial=2)
    extremes = (None,) * 3 if dtype == torch.float32 else (per_edge, x, x)
    shared_gradients(x, 0, index[:, None, None].expand_as(per_edge), *extremes, True, True, True)


def mix_experts(dtype):
    ids, x, weights = torch.empty(40, 6, dtype=torch.int64), torch.empty(40, 2880, dtype=dtype), torch.empty(40, 6)
    places = experts.routes(ids, 64)[2]
    rows = experts.spread_tokens(x, None if dtype == torch.float32 else weights, places)
    experts.combined_rows(rows, weights, None if dtype == torch.float32 else places)
    experts.dotted_rows(rows, x, places, 6)
    if dtype != torch.float64:
        matrices = torch.empty(2, 2880, 200, dtype=dtype).mT
        experts.multiplied(x, matrices, matrices[..., 0], ids)
        experts.multiplied(x[:1], matrices.contiguous(), None, ids[:1])


def sum_sparse_rows(dtype):
    index, table = torch.empty(1, 2**18, dtype=torch.int64), torch.empty(2**18, 8, dtype=dtype)
    sparse = torch.sparse_coo_tensor(index, table.clone(), table.shape, check_invariants=False)
    ops.sparse_add(table, sparse, alpha=2, out=table)
    ops.coalesce(sparse)


def multiply_blocks(dtype):
    for block in ((16, 16), (128, 128), (3, 5)) if dtype == torch.bfloat16 else ((64, 64),):
        pattern, values = torch.empty(2, 41, dtype=torch.int64), torch.empty(41, *block, dtype=dtype)
        sparse = torch.sparse_bsr_tensor(*pattern, values, (40 * block[0], 40 * block[1]), check_invariants=False)
        ops.addmm(values[0, 0, 0], sparse, torch.empty(sparse.shape[1], 1024, dtype=dtype))
        ops.mm(sparse, torch.empty(sparse.shape[1], 3, dtype=dtype))
        tokens = torch.empty(256, sparse.shape[1], dtype=dtype)
        sampled_blocks(sparse, torch.empty(256, sparse.shape[0], dtype=dtype).t(), tokens, dtype == torch.float64, 1)
        if dtype == torch.float32:
            torch.set_float32_matmul_precision("high")
            ops.mm(sparse, torch.empty(sparse.shape[1], 4096))
            sampled_blocks(sparse, tokens.t().contiguous(), tokens, 0, 1)
            torch.set_float32_matmul_precision("highest")
        if block[0] == 16:
            ops.mm(torch.empty(1024, sparse.shape[0], dtype=dtype), sparse)
    tokens = torch.empty(2048, sparse.shape[0], dtype=dtype)  # enough to split the sums
    sampled_blocks(sparse, tokens.t(), torch.empty(2048, sparse.shape[1], dtype=dtype), 1, 1)
    if dtype == torch.float32:  # a tile of one element
        lone = torch.sparse_bsr_tensor(*pattern, torch.empty(41, 1, 2), (40, 80), check_invariants=False)
        ops.mm(lone, torch.empty(80, 1))
    if dtype == torch.bfloat16:  # enough to turn the dense factor, and too many to scan
        indices, values = torch.empty(2**16, dtype=torch.int64), torch.empty(2**16, 16, 16, dtype=dtype)
        sparse = torch.sparse_bsr_tensor(indices[:513], indices, values, (8192, 8192), check_invariants=False)
        ops.mm(torch.empty(1024, 8192, dtype=dtype), sparse)


def call_samples(names, shapes):
    for name in names:
        dtype = torch.bfloat16 if torch.bfloat16 in traits_of(name).dtypes else None
        for call in (call for shape in shapes for call in calls_of(name, shape, dtype)):
            with contextlib.suppress(NotImplementedError):
                ops.PUBLIC[name].function(*call.args, **call.kwargs)


def assert_runs_once(kernel):
    """Triton may clone impure assembly for a second layout, or give one element to several threads."""
    source, laid_out = (
        [line for line in kernel.asm[stage].splitlines() if WRITES_SHARED.search(line)] for stage in ("ttir", "ttgir")
    )
    assert len(laid_out) == len(source) > 0, kernel.name
    for line in laid_out:
        elements = math.prod(map(int, re.search(r"-> tensor<([\dx]+)xi32", line)[1].split("x")))
        assert elements % (32 * kernel.metadata.num_warps) == 0, kernel.name


def main(name, dtypes, operators, wide, most):
    target, compiled, known, forms = TARGETS[name], [], set(), collections.defaultdict(set)
    triton.runtime.driver.set_active(AbsentDriver(target))
    is_nvidia = target.backend == "cuda"
    sizes = 132, 50 << 20, is_nvidia * (SHARED_BYTES[name] - 2048), is_nvidia, SHARED_BYTES[name], target.warp_size
    features = {"has_tf32": name in ("sm_80", "sm_90"), "has_vector_atomics": name == "sm_90"}
    device.INTERPRETER = device.Hardware(*sizes, is_hopper=name == "sm_90", **features)

    def compile_instead(step):
        # What else kernels are specialised for seldom changes which of their branches compile.
        branches = [kind for kind in step.variant.kinds if type(kind) is str and kind != step.arguments.get("OPERATOR")]
        forms[form := (step.variant.kernel, compiler.has_descriptors(step.variant), *branches)].add(step.variant.kinds)
        if step.variant.kernel.__name__ in known or len(forms[form]) > most:
            return lambda *arguments: None
        # One operator's name is as good as another's, and each would be compiled anew.
        named = zip(step.arguments, step.variant.kinds, strict=True)
        variant = step.variant._replace(kinds=tuple(["any" if name == "OPERATOR" else kind for name, kind in named]))
        compiled.append(compiler.compile_variant(variant))
        if not compiler.has_descriptors(variant):  # or else a launcher would be built in vain
            assert compiler.signature_of(variant) == compiled[-1].src.signature
        if wide and not any(kernel.name == compiled[-1].name for kernel in compiled[:-1]):
            narrow, variant = variant, variant._replace(wide=True)
            compiled.append(compiler.compile_variant(variant))
            has_integers = int in leaves_of(variant.kinds)
            assert not (is_nvidia and has_integers and driver.takes_our_parameters(compiled[-1], narrow))
        if is_nvidia:
            assert driver.takes_our_parameters(compiled[-1], variant)
            binary_only = mock.Mock(metadata=compiled[-1].metadata, asm={"cubin": compiled[-1].asm["cubin"]})
            assert driver.takes_our_parameters(binary_only, variant)
        assert compiled[-1].metadata.shared <= SHARED_BYTES[name]
        if step.most_extra_smem:
            assert_runs_once(compiled[-1])
        if "wgmma" in compiled[-1].asm.get("ptx", "") and sum(side.value for side in step.arguments["TILE"][:2]) > 128:
            assert "assertfail" not in compiled[-1].asm["ptx"]  # see `bears_asserts`
        if step.most_extra_smem and variant.kernel.__name__ in TAKE_ALL_SHARED:
            assert compiled[-1].metadata.shared <= device.TRITONS_OWN_SHARED_BYTES
        return lambda *arguments: None

    def compile_plain(kernel, grid, *args, **kwargs):
        compiled.append(kernel.warmup(*args, grid=grid, **kwargs))
        advice = "needs @triton.jit(debug=True), or else a GPU skips its device_assert"
        assert compiled[-1].metadata.debug or "device_assert" not in kernel.src, f"{kernel.__name__} {advice}"
        for tensor in (item for item in (*args, *kwargs.values()) if isinstance(item, torch.Tensor)):
            tensor.untyped_storage().fill_(0)

    # The host may read what a kernel would have written.
    cuda.empty_strided = lambda *layout, allocate=cuda.empty_strided: allocate(*layout).zero_()
    executor.launchers_of = lambda plan: list(map(compile_instead, plan.launches))
    JITFunction.__getitem__ = lambda kernel, grid: functools.partial(compile_plain, kernel, grid)
    if name == "sm_75":  # which has the least shared memory. It comes first, so that `most` does not skip it.
        linear_with_a_bias(torch.float16)
    for dtype in (getattr(torch, name) for name in dtypes):
        if not operators:
            call_operators(dtype)
    known |= {kernel.name for kernel in compiled}  # so that the samples add only the kernels that those calls miss
    dense = [name for name, row in ops.PUBLIC.items() if row.keys != ops.SPARSE]
    call_samples(operators or dense, SAMPLE_SHAPES if most > 1 else SAMPLE_SHAPES[1:2])
    assembly = "".join(kernel.asm.get("ptx", "") for kernel in compiled)
    instructions = sorted(
        {word for word in assembly.split() if word.startswith(("ld.", "atom.", "red.", "cp.", "wgmma."))}
    )
    print(json.dumps({"kernels": sorted({kernel.name for kernel in compiled}), "instructions": instructions}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("name", choices=TARGETS)
    parser.add_argument("dtypes", nargs="*", default=["bfloat16", "float32", "float64", "int8", "bool"])
    parser.add_argument("--operators", nargs="*", help="only the samples of these")
    parser.add_argument("--wide", action="store_true", help="each kernel also with 64-bit offsets")
    parser.add_argument("--most", type=int, default=999, help="variants of each kernel and method")
    main(**vars(parser.parse_args()))
