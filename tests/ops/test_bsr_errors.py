"""Bad block-sparse products, and the sparse calls that are not ours."""

import pytest
import torch
from torch.nn import functional

import flag_gems
from flag_gems.kernels.bsr import block_columns, block_product
from flag_gems.runtime.compat import interpreter

from ..accuracy_utils import DEVICE, data, gems_assert_equal, run_python
from ..blocks import blocks, with_values
from ..conftest import ON_GPU

pytestmark = pytest.mark.mm

# Each takes a sparse (32, 48) matrix, a sparse batch of two such, a dense (48, 8) matrix and a (32, 8) out.
BAD_CALLS = {
    "cannot be multiplied": lambda s, b, d, o: torch.mm(s, d[1:], out=o),
    "48. and .3, 48, 8. cannot": lambda s, b, d, o: torch.matmul(b, d.expand(3, -1, -1), out=o),
    "expected matrices": lambda s, b, d, o: torch.mm(b, d, out=o),
    "the same batch size": lambda s, b, d, o: torch.bmm(b, d[None], out=o),
    "at least one dimension": lambda s, b, d, o: torch.matmul(s, d[0, 0], out=o),
    "at most two dimensions": lambda s, b, d, o: functional.linear(d.t(), b),
    "one dtype.*float16": lambda s, b, d, o: torch.mm(s, d.half(), out=o),
    "one dtype.*float64": lambda s, b, d, o: torch.addmm(o.double(), s, d, out=o),
    "out tensor to have dtype": lambda s, b, d, o: torch.mm(s, d, out=o.half()),
    "cannot be broadcast": lambda s, b, d, o: torch.addmm(d, s, d, beta=0, out=o),
    "cannot hold": lambda s, b, d, o: o[:1].addmm_(s, d),
    "single memory location": lambda s, b, d, o: torch.mm(s, d, out=o[:1].expand(32, 8)),
    "automatic differentiation": lambda s, b, d, o: torch.matmul(s, d.requires_grad_(), out=o),
    "without overflow": lambda s, b, d, o: torch.addmm(o, s, d, alpha=1e300, out=o),
    "do not make a block-sparse tensor": lambda s, b, d, o: torch.mm(malformed([0, 1], [0]), d, out=o),
    "every block is out of bounds": lambda s, b, d, o: torch.mm(malformed([0, 1, 1], [0], (32, 0)), d[:0], out=o),
    "expected BSR @ dense": lambda s, b, d, o: flag_gems.bsr_dense_mm(s.to_dense(), d, o),
}


def malformed(offsets, indices, shape=(32, 48)):
    values = data((len(indices), 16, 16))
    return torch.sparse_bsr_tensor(offsets, indices, values, shape, device=DEVICE, check_invariants=False)


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_says_why_and_writes_nothing(message):
    arguments = blocks((32, 48), (16, 16)), blocks((2, 32, 48), (16, 16)), data((48, 8)), (out := data((32, 8)))
    before = out.clone()
    with flag_gems.use_gems(strict=True), pytest.raises(RuntimeError, match=message):
        BAD_CALLS[message](*arguments)
    gems_assert_equal(out, before)


@pytest.mark.gpu
def test_operands_on_different_devices():
    sparse, dense = blocks((32, 48), (16, 16)), data((48, 8))
    for factors in ((sparse, dense.cpu()), (sparse.cpu(), dense)):
        with flag_gems.use_gems(strict=True), pytest.raises(RuntimeError, match="same device"):
            torch.matmul(*factors)


BAD_PATTERNS = {
    "too large": ([0, 1, 2], [0, 3]),
    "negative": ([0, 1, 2], [-1, 0]),
    "beyond 32 bits": ([0, 1, 2], [0, 2**32]),
    "falling offsets": ([0, 9, 2], [0, 1]),
    "offsets beyond the blocks": ([0, 1, 9], [0, 1]),
    "a negative offset": ([-4, 1, 2], [0, 1]),
}


@pytest.mark.skipif(ON_GPU, reason="a device-side assert ends the process's use of the GPU")
@pytest.mark.parametrize("pattern", BAD_PATTERNS)
@pytest.mark.parametrize("route", ["small tile", "large tile", "scan", "sort"])
def test_a_bad_pattern_stops_the_call_before_it_writes(pattern, route, replan):
    replan.setattr(block_columns, "MOST_SCANNED", 0 if route == "sort" else 2**20)
    replan.setattr(block_product, "bears_asserts", lambda *_: route == "small tile")
    sparse = malformed(*BAD_PATTERNS[pattern])
    left, right = (sparse, data((48, 8))) if route.endswith("tile") else (data((8, 32)), sparse)
    out = torch.full((left.shape[0], right.shape[1]), 0.5)
    with pytest.raises(RuntimeError, match=r"out of bounds|must rise"):
        flag_gems.mm(left, right, out=out)
    assert out.eq(0.5).all()


@pytest.mark.skipif(ON_GPU, reason="only the interpreter's asserts can be put off")
@pytest.mark.parametrize("pattern", BAD_PATTERNS)
def test_until_its_check_fails_a_product_reads_inside_its_operands(pattern, replan):
    def amid_nan(*shape):
        return torch.full((21, *shape), torch.nan)[10].fill_(1)

    replan.setitem(interpreter._builder_methods(), "create_assert", lambda *_: None)
    sparse = with_values(malformed(*BAD_PATTERNS[pattern]), amid_nan(2, 16, 16))
    assert flag_gems.mm(sparse, amid_nan(48, 8)).isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("product", ["s @ d", "d @ s", "s.half() @ d.half().repeat(1, 2**12)"])
def test_a_bad_column_is_a_device_side_assert(product):
    script = f"""
        import torch, flag_gems
        d = torch.ones(16, 16, device="cuda")
        s = torch.sparse_bsr_tensor([0, 1], [2**30], d[None], (16, 16), device="cuda")
        with flag_gems.use_gems(strict=True):
            ({product}).cpu()
    """
    assert "device-side assert" in run_python(script=script, check=False).stderr


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc], ids=str)
def test_other_layouts_take_other_kernels(layout, launches):
    full, dense = data((8, 12)), data((12, 4)).requires_grad_()
    sparse = full.to_sparse(layout=layout)
    with flag_gems.use_gems() as gems:
        found = sparse @ dense, functional.linear(dense.t(), sparse).t()
        (grad,) = torch.autograd.grad(found[0].sum(), dense)
    for result in found:
        gems_assert_equal(result, full @ dense)
    gems_assert_equal(grad, full.sum(0)[:, None].expand(-1, 4))
    assert "gems_bsr_product_kernel" not in launches.kernels
    assert gems.report() == {"mm": {"gems": 3, "native": 0, "reasons": {}}}


def outcome(call):
    try:
        return call().to_dense().tolist()
    except (RuntimeError, ValueError) as error:
        return type(error)


@pytest.mark.parametrize(
    ("reason", "call"),
    [
        ("torch.complex64 data", lambda s, d: s.to(torch.complex64) @ d.cfloat()),
        ("torch.int32 data", lambda s, d: s.int() @ d.int()),
        ("torch.sparse_bsr @ torch.sparse_bsr", lambda s, d: s @ s),
        ("a torch.sparse_bsr input or out", lambda s, d: torch.addmm(s, s, d)),
        ("a sparse tensor with dense dimensions", lambda s, d: torch.mm(d[..., None].to_sparse_bsr((4, 4), 1), d)),
        ("a sparse tensor with dense dimensions", lambda s, d: torch.mm(d[..., None].to_sparse_csr(1), d)),
    ],
)
def test_forms_that_we_lack_behave_as_native(reason, call):
    sparse, dense = blocks((8, 8), (4, 4)), data((8, 8))
    expected = outcome(lambda: call(sparse, dense))
    with flag_gems.use_gems() as gems:
        assert outcome(lambda: call(sparse, dense)) == expected
    assert any(reason in entry["reasons"] for entry in gems.report().values())
