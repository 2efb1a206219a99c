"""PyTorch's own samples and error inputs for every operator that we replace, with native as the reference."""

import functools
import re
import warnings

import pytest
import torch
from torch.utils._pytree import tree_map_only

import flag_gems
import operator_table
from flag_gems.ops.sparse.csr_products import SLOWER
from flag_gems.runtime.fallback import REJECTED
from flag_gems.sample_calls import traits_of

from ..accuracy_utils import ALL_DTYPES, DEVICE, ROOT, assert_same_strides
from ..blocks import exact
from ..calls import DENSE_NAMES
from ..conftest import ALL_SAMPLES
from ..markers import for_every_operator

pytest.importorskip("expecttest")

INDEXING = [
    "gather",
    "scatter",
    "scatter_add",
    *[f"scatter_reduce.{reduce}" for reduce in ("sum", "prod", "mean", "amax", "amin")],
    "__getitem__",
    "index_put",
    "index_add",
    "index_select",
    *[f"index_reduce.{reduce}" for reduce in ("prod", "mean", "amax", "amin")],
    "_segment_reduce.lengths",
    "_segment_reduce.offsets",
    "index_copy",
    "index_fill",
    "take",
    "put",
    "nn.functional.embedding",
    "nn.functional.embedding_bag",
]
# Any other operator has PyTorch's samples under its own name, if it has any.
INDEXING = list(dict.fromkeys([*INDEXING, *[name.removesuffix("_") for name in DENSE_NAMES]]))
PRODUCTS = {"mm": 0, "addmm": 1, "bmm": 0, "baddbmm": 1, "matmul": 0, "nn.functional.linear": 1}  # what is made sparse
# Unless told otherwise, the interpreter takes every sample forward in one dtype, and an even share of the rest.
SHARE = None if ALL_SAMPLES else 3
DTYPES = ALL_DTYPES if ALL_SAMPLES else [torch.float32, torch.bfloat16, torch.int64]


@functools.cache
def operators():
    # On import, PyTorch's test tools forbid later changes to the backends' flags.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_db}


def operator_named(name):
    return operators().get(name) or pytest.skip("PyTorch has no samples of it")


def samples(name, dtype, most=None, requires_grad=False):
    """The operator's arguments: the input, the rest, and the keywords."""
    is_ours = name not in DENSE_NAMES or dtype in traits_of(name).dtypes
    if not is_ours or dtype not in operator_named(name).supported_dtypes(DEVICE):
        pytest.skip("the operator lacks this dtype")
    found = list(operators()[name].sample_inputs(DEVICE, dtype, requires_grad=requires_grad))
    for sample in found if name.endswith((".amax", ".amin")) else ():
        if not sample.kwargs.get("include_self", True):  # PyTorch would give it a share of the gradient if it tied
            sample.input.detach().fill_(100)
    return found[:: -(-len(found) // (most or len(found)))]


def run(function, sample, backward=False, dtype=None):
    """The result and the gradients, on copies that keep the sample's strides."""

    def copy(tensor):
        wanted = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        if tensor.layout == torch.strided and not tensor.is_contiguous() and 0 not in tensor.stride():
            tensor = torch.empty_strided(tensor.shape, tensor.stride(), dtype=wanted, device=tensor.device).copy_(
                tensor
            )
        else:
            tensor = tensor.to(wanted, copy=True)
        leaves.append(tensor.detach().requires_grad_(backward and tensor.is_floating_point()))
        return leaves[-1]

    leaves = []
    first, args, kwargs = tree_map_only(torch.Tensor, copy, (sample.input, sample.args, sample.kwargs))
    result, leaves = function(first, *args, **kwargs), [leaf for leaf in leaves if leaf.requires_grad]
    if not result.requires_grad:
        return [result]
    weights = torch.arange(result.numel(), device=DEVICE).remainder(3).view(result.shape).to(result.dtype)
    gradients = torch.autograd.grad(result, leaves, weights, allow_unused=True)
    return [result.detach(), *[gradient.to_dense() for gradient in gradients if gradient is not None]]


def has_sparse_gradient(sample):
    return bool(sample.kwargs.get("sparse") or sample.kwargs.get("sparse_grad"))


def strided(sample):
    relaid = sample.noncontiguous()
    # On a GPU, PyTorch's own `max_norm` kernel takes a row's stride for its width, and writes outside such a table.
    if DEVICE == "cuda" and sample.kwargs.get("max_norm") is not None:
        relaid.input = sample.input
    return relaid


def check(function, sample, dtype, backward):
    """Native may be off by a rounding at each step in 16 bits, so there the reference is its result in fp32."""
    is_half = dtype in (torch.float16, torch.bfloat16)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            expected = run(function, sample, backward, torch.float32 if is_half else None)
        except RuntimeError as error:  # some samples have no derivative
            if not backward:
                raise
            with flag_gems.use_gems(), pytest.raises(type(error), match=re.escape(str(error))):
                run(function, sample, backward)
            return check(function, sample, dtype, backward=False)
        with flag_gems.use_gems(strict=not has_sparse_gradient(sample)) as gems:
            found = run(function, sample, backward)
    for ours, native in zip(found, expected, strict=True):
        assert ours.dtype == dtype
        assert_same_strides(ours, native)
        is_rounded = dtype.is_floating_point and native.numel()
        allowed = 8 * torch.finfo(dtype).eps * float(native.nan_to_num(0, 0, 0).abs().max()) if is_rounded else 0
        torch.testing.assert_close(ours, native.to(dtype), rtol=0, atol=allowed, equal_nan=True, msg=sample.summary())
    return gems.report().keys()


@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", INDEXING)
def test_samples(name, dtype):
    operator, reached = operator_named(name), set()
    for sample in samples(name, dtype, None if dtype == torch.float32 else SHARE):
        reached |= check(operator.op, sample, dtype, backward=False)
    for sample in samples(name, dtype, SHARE if dtype == torch.float32 else SHARE and 2):
        for relaid in (sample, strided(sample)):
            reached |= check(operator.op, relaid, dtype, backward=dtype in operator.supported_backward_dtypes(DEVICE))
        if operator.inplace_variant and not sample.broadcasts_input:
            reached |= check(operator.inplace_variant, strided(sample), dtype, backward=False)
    assert reached


@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize("name", INDEXING)
def test_gradcheck(name):
    operator = operator_named(name)
    for sample in samples(name, torch.float64, SHARE and 2, requires_grad=True):
        if has_sparse_gradient(sample) or "max_norm" in sample.kwargs:
            continue
        arguments = [sample.input, *sample.args]
        places = [k for k, given in enumerate(arguments) if isinstance(given, torch.Tensor) and given.requires_grad]

        def function(*tensors, sample=sample, arguments=arguments, places=places):
            given = [tensors[places.index(k)] if k in places else argument for k, argument in enumerate(arguments)]
            return operator.gradcheck_wrapper(operator.op, *given, **sample.kwargs)

        options = {"inputs": [arguments[k] for k in places], "fast_mode": True, "nondet_tol": 1e-10}
        checks = [functools.partial(torch.autograd.gradcheck, check_forward_ad=operator.supports_forward_ad)]
        for gradcheck in checks + [torch.autograd.gradgradcheck] * operator.supports_gradgrad:
            if gradcheck(function, **options, raise_exception=False):  # some samples lie on a kink
                with flag_gems.use_gems(strict=True):
                    gradcheck(function, **options)


@pytest.mark.parametrize("name", INDEXING)
def test_error_inputs(name):
    operator = operator_named(name)
    if operator.error_inputs_func is None:
        pytest.skip("PyTorch has none")
    for error in operator.error_inputs(DEVICE):
        sample = error.sample_input
        with flag_gems.use_gems(strict=True), pytest.raises(error.error_type) as raised:
            operator.op(sample.input, *sample.args, **sample.kwargs)
        assert raised.type is not flag_gems.FallbackError


@pytest.mark.parametrize("name", PRODUCTS)
def test_product_samples_with_a_block_sparse_factor(name):
    checked = 0
    for sample in samples(name, torch.float32):
        arguments, place = [sample.input, *sample.args], PRODUCTS[name]
        if arguments[place].dim() < 2 or not arguments[place].numel():
            continue
        expected = operators()[name].op(*map(exact, arguments), **sample.kwargs)
        arguments[place] = arguments[place].to_sparse_bsr((arguments[place].shape[-2], 1))
        with flag_gems.use_gems(strict=True) as gems:
            found = operators()[name].op(*arguments, **sample.kwargs)
        torch.testing.assert_close(exact(found), expected, rtol=1e-4, atol=1e-3)
        checked += bool(gems.report())
    assert checked


@for_every_operator
def test_the_manual_lists_every_operator_and_every_reason_to_fall_back():
    manual = operator_table.MANUAL.read_text(encoding="utf-8")
    assert manual == operator_table.with_current_table(manual), "`make figures` or `make gate OP=...` rewrites it"
    fallbacks = manual.split("\n## ")[1]
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    raised = {
        re.sub(r"\\{.*?\\}", r"[\\w.]+", re.escape(text)) for text in re.findall(r'UnsupportedError\(f?"(.*)"', source)
    }
    raised |= {re.escape(REJECTED), SLOWER, "a kernel cannot be built: .*", "a bug in flag_gems: .*"}
    reasons = [
        reason for cell in re.findall(r"\| (`[^|]*) \|$", fallbacks, re.M) for reason in re.findall("`(.*?)`", cell)
    ]
    assert [pattern for pattern in raised if not any(re.fullmatch(pattern, reason) for reason in reasons)] == []
    assert [reason for reason in reasons if not any(re.fullmatch(pattern, reason) for pattern in raised)] == []
