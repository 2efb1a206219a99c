"""What a sparse tensor's gradient is, who may look at it, and what it costs, in every layout."""

import contextlib

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import flag_gems

from ..accuracy_utils import DEVICE, data, gems_assert_equal, run_python

pytestmark = pytest.mark.mm

LAYOUTS = {"csr": torch.sparse_csr, "csc": torch.sparse_csc, "bsr": torch.sparse_bsr, "bsc": torch.sparse_bsc}
every_layout = pytest.mark.parametrize("layout", LAYOUTS)

# Each is weight @ x.
PRODUCTS = {
    "@": torch.matmul,
    "linear": lambda weight, x: functional.linear(x.t(), weight).t(),
    "transposed": lambda weight, x: (x.t() @ weight.t()).t(),
    "sparse.mm": torch.sparse.mm,
    "sparse.addmm": lambda weight, x: torch.sparse.addmm(x[0], weight, x, beta=0),
    "mm": torch.mm,
    "mv": lambda weight, x: torch.mv(weight, x[:, 0])[:, None],
}


def ours(layout, product):
    """A context that refuses fallbacks, except for a CSR matrix times a vector, which is left to cuSPARSE."""
    return flag_gems.use_gems(strict=product != "mv" or layout.startswith("b"))


def sparse_of(layout, offsets, indices, values, shape):
    parts = [torch.as_tensor(part, device=DEVICE) for part in (offsets, indices)]
    return torch.sparse_compressed_tensor(*parts, values, shape, layout=LAYOUTS[layout], check_invariants=False)


def converted(dense, layout):
    return dense.to_sparse(layout=LAYOUTS[layout], blocksize=(2, 2) if layout.startswith("b") else None)


def trained(layout):
    """A square matrix with a block that is not stored, the values that it is built from, and the same as dense."""
    dense = data((4, 4)).abs() + 1
    dense[:2, 2:] = 0
    like = converted(dense, layout)
    parts = (
        (like.crow_indices(), like.col_indices()) if layout.endswith("r") else (like.ccol_indices(), like.row_indices())
    )
    values = like.values().clone().requires_grad_()
    return sparse_of(layout, *parts, values, like.shape), values, dense


@pytest.mark.parametrize("layout", ["csr", "bsr"])
@pytest.mark.parametrize(("columns", "expected"), [([1, 0], [10, 1]), ([1, 1], [10, 10])])
@pytest.mark.parametrize("product", PRODUCTS)
def test_unsorted_or_repeated_columns(layout, columns, expected, product):
    """pytorch 90910."""
    side = 2 if layout == "bsr" else 1
    values = torch.ones(2, *[side] * (2 * side - 2), device=DEVICE, requires_grad=True)
    x = torch.tensor([1.0, 10], device=DEVICE).repeat_interleave(side)[:, None]
    weight = sparse_of(layout, [0, 2], columns, values, (side, 2 * side))
    with ours(layout, product):
        loss = PRODUCTS[product](weight, x).sum()
    assert torch.autograd.grad(loss, values)[0].view(2, -1).t().tolist() == [expected] * side**2


@pytest.mark.parametrize("way", ["forward outside", "dispatch mode"])
def test_pytorchs_own_derivative_of_unsorted_columns_is_mended_in_a_context(way):
    values, x = torch.ones(2, device=DEVICE, requires_grad=True), torch.tensor([[1.0], [10]], device=DEVICE)
    weight = sparse_of("csr", [0, 2], [1, 0], values, (1, 2))
    loss = (weight @ x).sum()
    with flag_gems.use_gems():
        if way == "dispatch mode":
            with FlopCounterMode(display=False), torch.autocast(DEVICE, torch.bfloat16):
                loss = (weight @ x).sum()
        loss.backward()
    assert values.grad.tolist() == [10, 1]


@every_layout
@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("asks", ["backward", "grad of computed values"])
def test_the_dense_gradient_is_never_built(layout, product, asks):
    """pytorch 41128. The interpreter is too slow for its 300,000 rows, so this watches the allocator."""
    size, block = 256 if DEVICE == "cpu" else 300_000, (16, 16) * layout.startswith("b")
    offsets = torch.arange(size // (16 if block else 1) + 1).clamp(max=2)
    values, x = torch.ones(2, *block, device=DEVICE, requires_grad=True), torch.ones(size, 1, device=DEVICE)
    weight = sparse_of(layout, offsets, [5, 0], values if asks == "backward" else values * 1, (size, size))
    weight.register_hook(lambda grad: 2 * grad)
    with ours(layout, product), torch.autocast(DEVICE, torch.bfloat16):
        loss = PRODUCTS[product](weight, x).sum() + PRODUCTS[product](weight, x).sum()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profile:
        gradient = (loss.backward() or values.grad) if asks == "backward" else torch.autograd.grad(loss, values)[0]
    assert gradient.eq(4).all()
    assert 0 < max(max(event.cpu_memory_usage, event.device_memory_usage) for event in profile.events()) < size**2


def test_nothing_depends_on_the_executor_and_dense_products_run_no_python():
    script = """
        import sys, torch, flag_gems
        from flag_gems.runtime import cpp_executor
        from tests.ops import test_sparse_gradients as tests

        assert cpp_executor.load(60) is None
        for layout in "csr", "bsr":
            for product in tests.PRODUCTS:
                tests.test_the_dense_gradient_is_never_built(layout, product, "grad of computed values")
        x, calls = torch.ones(2, 2, device=flag_gems.device, requires_grad=True), []
        with flag_gems.use_gems():
            sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
            torch.addmm(x, torch.mm(x, x), torch._C._nn.linear(x @ x, x))
            sys.setprofile(None)
        assert not calls
    """
    run_python(script=script, FLAG_GEMS_EXECUTOR="python", TRITON_INTERPRET="1" if DEVICE == "cpu" else None)


HOOKS = {
    "product": lambda grad: grad * 2,
    "any operators": lambda grad: grad.clone().clamp(-99, 99) + grad.detach(),
    "in place": lambda grad: grad.mul_(2) is None or None,
}


@every_layout
@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("product", ["linear", "transposed", "mm"])
def test_a_hook_on_the_sparse_tensor_changes_the_gradient_of_its_values(layout, hook, autocast, product):
    (weight, values, dense), x = trained(layout), data((4, 3))
    weight.register_hook(HOOKS[hook])
    with flag_gems.use_gems(strict=True), torch.autocast(DEVICE, torch.bfloat16, autocast):
        loss = PRODUCTS[product](weight, x).sum()
    loss.backward()
    expected = converted(dense.sign() * (2 * x.sum(1) + 100), layout).values() - 100
    gems_assert_equal(values.grad, expected)


@every_layout
@pytest.mark.parametrize("origin", ["leaf", "converted", "kept by a hook", "asked for"])
@pytest.mark.parametrize("autocast", [False, True])
def test_whoever_gets_a_dense_gradient_from_pytorch_gets_it_from_us(layout, origin, autocast):
    (weight, _, dense), x, kept = trained(layout), data((4, 3)), []
    leaf = weight.detach().requires_grad_() if origin == "leaf" else dense.requires_grad_()
    weight = leaf if origin == "leaf" else converted(leaf, layout) if origin == "converted" else weight
    weight.register_hook(kept.append)
    with flag_gems.use_gems(strict=True), torch.autocast(DEVICE, torch.bfloat16, autocast):
        loss = (weight @ x).sum() + (x.t() @ weight.t()).sum()
    expected = 2 * x.sum(1).expand(4, 4)
    found = torch.autograd.grad(loss, weight)[0] if origin == "asked for" else loss.backward() or leaf.grad
    x.zero_()
    if origin in ("leaf", "converted"):
        assert type(found) is torch.Tensor
    assert (kept[0] if found is None else found).tolist() == expected.tolist()


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("autocast", [False, True])
def test_sparse_mm_gives_a_leaf_a_sparse_gradient(layout, autocast):
    """pytorch_geometric 1400."""
    leaf = converted(torch.tensor([[1.0, 0, 2], [0, 3, 0]], device=DEVICE), layout).requires_grad_()
    ones = torch.ones(3, 1, device=DEVICE, requires_grad=True)
    for steps in 1, 2:
        with flag_gems.use_gems(strict=True), torch.autocast(DEVICE, torch.bfloat16, autocast):
            loss = torch.sparse.mm(leaf, ones).sum()
        loss.backward()
        assert (ones.grad / steps).flatten().tolist() == [1, 3, 2]
        assert leaf.grad.layout == (torch.sparse_csr if layout == "csr" else torch.sparse_coo)
        assert (leaf.grad.to_dense() / steps).tolist() == [[1, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize("layout", ["csr", "bsr"])
def test_sparse_and_dense_gradients_of_one_tensor_add_up(layout):
    (weight, values, dense), x = trained(layout), data((4, 3))
    weight.retain_grad()
    outside = weight.values().sum()
    with flag_gems.use_gems(strict=True):
        loss = weight.values().sum() + (weight @ x).sum() + weight.to_dense().sum() + outside
    loss.backward()
    gems_assert_equal(weight.grad, 3 * dense.sign() + x.sum(1))
    gems_assert_equal(values.grad, converted(dense.sign() * (x.sum(1) + 100), layout).values() - 97)


def test_a_sum_of_two_patterns():
    (weight, values, dense), x = trained("csr"), data((4, 3))
    with flag_gems.use_gems():
        total = weight + torch.ones(4, 4, device=DEVICE).to_sparse_csr()
        ((total @ x).sum() + torch.sparse.mm(weight, x).sum()).backward()
    gems_assert_equal(values.grad, 2 * x.sum(1).expand(4, 4)[dense != 0])


@every_layout
@pytest.mark.parametrize("product", PRODUCTS)
def test_a_kept_loss_keeps_nothing(layout, product):
    (weight, _, _), x, saved = trained(layout), data((4, 1)).requires_grad_(), []

    def pack(tensor):
        parts = [tensor] if tensor.layout == torch.strided else [tensor.detach().values()]
        saved.extend(StorageWeakRef(part.untyped_storage()) for part in parts)
        return tensor

    weight = weight.double()
    with ours(layout, product), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = PRODUCTS[product](weight, x.double()).sum()
    del weight
    loss.backward()
    assert saved
    assert all(memory.expired() for memory in saved)


@every_layout
@pytest.mark.parametrize("product", PRODUCTS)
def test_frozen_values_that_are_edited_before_the_backward(layout, product):
    x = data((4, 1)).requires_grad_()
    with torch.no_grad():
        weight, values, _ = trained(layout)
    with ours(layout, product):
        loss = PRODUCTS[product](weight, x).sum()
    values.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_factor_that_is_stepped_during_the_backward():
    leaf, x = trained("bsr")[0].detach().requires_grad_(), data((3, 4)).requires_grad_()
    x.register_post_accumulate_grad_hook(lambda own: own.detach().add_(1) is None or None)
    with flag_gems.use_gems(strict=True), pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (x @ leaf.t()).sum().backward()


@pytest.mark.parametrize("inside", ["forward", "recomputation"])
def test_a_checkpoint_whose_own_contexts_differ(inside):
    (weight, _, dense), x = trained("csr"), data((4, 4)).requires_grad_()
    scopes = [
        flag_gems.use_gems() if run == inside else contextlib.nullcontext() for run in ("forward", "recomputation")
    ]

    def twice(x):
        return torch.mm(weight, functional.linear(x, weight))

    checkpoint(twice, x, use_reentrant=False, context_fn=lambda: scopes).sum().backward()
    gems_assert_equal(x.grad, dense.sum(0)[:, None] * dense.sum(0))


def test_a_context_around_a_part_of_nested_checkpoints():
    (weight, _, dense), x = trained("csr"), data((4, 4)).requires_grad_()

    def inner(x):
        x = torch.mm(weight, x)
        with flag_gems.use_gems():
            x = torch.mm(weight, x)
        return torch.mm(weight, x)

    result = checkpoint(lambda x: weight @ checkpoint(inner, inner(x), use_reentrant=False), x, use_reentrant=False)
    with flag_gems.use_gems():
        (found,) = torch.autograd.grad(result.sum(), x)
    torch.testing.assert_close(found, dense.matrix_power(7).sum(0)[:, None].expand(4, 4))


@pytest.mark.parametrize("inside", ["forward", "backward"])
def test_a_square_weight_in_a_checkpoint_across_the_contexts_edge(inside):
    weight, x = converted(dense := data((4, 4)), "bsr").requires_grad_(), data((4, 4)).requires_grad_()
    with flag_gems.use_gems() if inside == "forward" else contextlib.nullcontext():
        result = checkpoint(functional.linear, x, weight, use_reentrant=False)
    with flag_gems.use_gems() if inside == "backward" else contextlib.nullcontext():
        result.backward(grad := data((4, 4)))
    torch.testing.assert_close((x.grad, weight.grad), (grad @ dense, grad.t() @ x.detach()), atol=0, rtol=0)


def test_a_learned_scale_of_the_sparse_tensor():
    (weight, values, dense), x = trained("csr"), data((4, 3))
    scale = torch.tensor(2.0, device=DEVICE, requires_grad=True)
    with flag_gems.use_gems(strict=True):
        ((weight * scale) @ x).sum().backward()
    gems_assert_equal(scale.grad, (dense @ x).sum())
    gems_assert_equal(values.grad, 2 * x.sum(1).expand(4, 4)[dense != 0])


@pytest.mark.parametrize("product", ["mm", "linear"])
@pytest.mark.usefixtures("unmeasured")
def test_a_compiled_step(product):
    (weight, values, dense), x = trained("bsr"), data((4, 3))
    torch.compiler.reset()
    with flag_gems.use_gems(strict=True):
        torch.compile(lambda: PRODUCTS[product](weight, x * 2).sum().backward(), backend="aot_eager")()
    gems_assert_equal(values.grad, converted(dense.sign() * (2 * x.sum(1) + 100), "bsr").values() - 100)
