"""transformers' mixtures of experts against their own `eager` loop."""

import contextlib
import copy
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import flag_gems
from flag_gems.patches._transformers import experts as ours

from ..accuracy_utils import DEVICE, indices, run_python
from ..fused.experts import module_of, with_gradients

transformers = pytest.importorskip("transformers")
moe = pytest.importorskip("transformers.integrations.moe")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_experts_per_tok": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
MODELS = {  # each has more experts than its tokens can choose
    "Qwen3Moe": {"num_experts": 16, "moe_intermediate_size": 8, "head_dim": 8},
    "Mixtral": {"num_local_experts": 16},
    "Olmoe": {"num_experts": 16},
    "DeepseekV3": {
        "n_routed_experts": 16,
        "moe_intermediate_size": 8,
        "first_k_dense_replace": 0,
        "n_group": 2,
        "topk_group": 1,
    }
    | LATENT,
    "GptOss": {"num_local_experts": 16, "head_dim": 8},
}
WAYS = "grouped_mm", "batched_mm", "flag_gems"


def model_of(name, implementation=None):
    network = getattr(transformers, f"{name}ForCausalLM")
    torch.manual_seed(0)
    model = network(network.config_class(**SIZES, **MODELS[name], experts_implementation=implementation))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model.to(DEVICE)


def results(model, forward=contextlib.nullcontext, call=None):
    ids = torch.tensor([[5, 9, 3], [7, 7, 30]], device=DEVICE)
    model.zero_grad()
    with forward():
        out = (model if call is None else call)(ids, labels=ids, use_cache=False)
    out.loss.backward()
    return out.logits, {name: own.grad for name, own in model.named_parameters()}


def close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def context_for(implementation):
    """Only what leads to our experts, which saves the interpreter's time."""
    return (
        contextlib.nullcontext()
        if implementation == "flag_gems"
        else flag_gems.use_gems(include=["transformers"], strict=True)
    )


@pytest.fixture(autouse=True)
def _unwritten_rows_are_nan(monkeypatch):
    """As they may be on any run."""

    class Poisoned(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows, offsets, in_forward):
            ctx.is_beyond, ctx.in_forward = torch.arange(len(rows), device=DEVICE)[:, None] >= offsets[-1], in_forward
            return rows.masked_fill(ctx.is_beyond & in_forward, torch.nan)

        @staticmethod
        def backward(ctx, grad):
            return grad.masked_fill(ctx.is_beyond & (not ctx.in_forward), torch.nan), None, None

    def grouped(rows, weight, offs, original=nn.functional.grouped_mm):
        if torch.compiler.is_compiling() or weight.dim() == 2:
            return original(rows, weight, offs=offs)
        return Poisoned.apply(original(Poisoned.apply(rows, offs, False), weight, offs=offs), offs, True)

    monkeypatch.setattr(nn.functional, "grouped_mm", grouped)


@pytest.mark.parametrize("implementation", [None, *WAYS[1:]])
@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_every_gradient(name, implementation, launches):
    expected, model = results(model_of(name, "eager")), model_of(name, implementation)
    with context_for(implementation):
        close(results(model), expected)
    assert ("gems_expert_linear_kernel" in launches.kernels) == (implementation == "batched_mm")
    assert "gems_move_tokens_kernel" in launches.kernels


@pytest.mark.parametrize(("name", "implementation"), [("Qwen3Moe", None), ("GptOss", "batched_mm")])
def test_generate(name, implementation):
    prompt, options = indices(29, (2, 3)) + 3, {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False}
    options |= {"attention_mask": torch.ones_like(prompt), "output_logits": True, "return_dict_in_generate": True}
    expected, model = model_of(name, "eager").eval().generate(prompt, **options), model_of(name, implementation).eval()
    with context_for(None) as gems:
        close(model.generate(prompt, **options).logits, expected.logits)
    assert gems.report()["transformers"]["gems"] == 2
    assert not implementation or gems.report()["expert_linear"]["gems"] == 4


@pytest.mark.parametrize("implementation", WAYS)
@pytest.mark.parametrize("frozen", ["experts", "all but the router", "all but the biases"])
def test_frozen_parts(implementation, frozen):
    models = [model_of("GptOss", own) for own in (implementation, "eager")]
    for name, parameter in (pair for model in models for pair in model.named_parameters()):
        trains = {"experts": "experts" not in name, "all but the router": "router" in name}
        parameter.requires_grad_(trains.get(frozen, name.endswith("proj_bias")))
    with context_for(implementation):
        close(*map(results, models))


@pytest.mark.parametrize("implementation", WAYS[:2])
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("inside", ["forward", "backward"])
def test_gradient_checkpointing_across_the_contexts_edge(implementation, is_reentrant, inside):
    expected, model = results(model_of("Mixtral", "eager")), model_of("Mixtral", implementation)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    if inside == "forward":
        return close(results(model, lambda: context_for(None)), expected)
    with context_for(None):
        return close(results(model, lambda: flag_gems.use_gems(include=["take"])), expected)


def experts_and_tokens(implementation, dtype=torch.float32, tokens=5, experts=4, width=16):
    module = module_of(implementation, experts, width, 8).to(DEVICE, dtype)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=width**-0.5)
    x, weights = torch.randn(tokens, width, device=DEVICE).to(dtype), torch.rand(tokens, 2, device=DEVICE)
    return module, (x, indices(experts, (tokens, 2)), weights)


def formula(module, x, ids, weights):
    """Of one expert after another, for any form."""
    out = 0
    for expert in range(module.num_experts):

        def project(rows, name, expert=expert):
            weight, bias = (
                getattr(module, name)[expert],
                getattr(module, f"{name}_bias")[expert] if module.has_bias else 0,
            )
            return rows @ (weight if module.is_transposed else weight.t()) + bias

        inner = (
            module._apply_gate(project(x, "gate_up_proj")) if module.has_gate else module.act_fn(project(x, "up_proj"))
        )
        out = out + project(inner, "down_proj") * (weights * (ids == expert)).sum(1, keepdim=True)
    return out


def assert_as_its_formula(module, given, tolerance=1e-4, call=None):
    def run(function, module, x, ids, weights):
        leaves = [x.detach().requires_grad_(), weights.detach().requires_grad_(), *module.parameters()]
        out = function(module, leaves[0], ids, leaves[1])
        assert out.dtype == x.dtype
        grad = (torch.arange(out.numel(), device=DEVICE) % 5 - 2).view(out.shape).to(out.dtype)
        return [own.double() for own in (out, *torch.autograd.grad(out, leaves, grad))]

    x, ids, weights = given
    found = run(lambda module, *rest: (module if call is None else call)(*rest), module, *given)
    for own, expected in zip(
        found, run(formula, copy.deepcopy(module).double(), x.double(), ids, weights.double()), strict=True
    ):
        torch.testing.assert_close(own, expected, atol=tolerance * float(expected.detach().abs().max()), rtol=0)


@pytest.mark.sanitize
@pytest.mark.parametrize("implementation", WAYS)
@pytest.mark.parametrize("form", ["plain", "biases", "transposed", "no gate", "learned gate", "only a learned gate"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_other_ranks_experts_count_as_zero(implementation, form, dtype):
    module, given = experts_and_tokens(implementation, dtype)
    given[1][::2, 1], given[1][1] = 4, 9
    if form == "biases":
        module.has_bias = True
        module.gate_up_proj_bias, module.down_proj_bias = map(nn.Parameter, torch.randn(2, 4, 16).to(given[0]))
    elif form == "transposed":
        module.is_transposed = True
        module.gate_up_proj.data, module.down_proj.data = (own.mT.contiguous() for own in module.parameters())
    elif form == "no gate":
        module.has_gate, module.up_proj = False, nn.Parameter(module.gate_up_proj[:, :8].detach().clone())
        del module.gate_up_proj
    elif form.endswith("learned gate"):
        module.act_fn = nn.PReLU().to(given[0])
    for name in ("gate_up_proj", "down_proj") if form.startswith("only") else ():
        weight = getattr(module, name).detach()
        delattr(module, name)
        module.register_buffer(name, weight)
    with context_for(implementation):
        assert_as_its_formula(module, given, 1e-4 if dtype == torch.float32 else 0.04)


@pytest.mark.parametrize("implementation", WAYS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_keeps_the_dtype_of_the_tokens(implementation, dtype):
    module, (x, *routing) = experts_and_tokens(implementation, dtype)
    with context_for(implementation):
        assert_as_its_formula(module, (x.float(), *routing), 0.04, torch.autocast(DEVICE, torch.bfloat16)(module))


def test_many_tokens_are_grouped_unless_that_product_refuses_their_width(launches, monkeypatch):
    monkeypatch.setattr(ours, "FEW_PAIRS", 10)
    half, single = torch.float16, torch.float32
    for tokens, width, dtype, is_grouped in (
        (5, 16, half, False),
        (6, 16, half, True),
        (6, 15, half, False),
        (5, 16, single, True),
    ):
        module, given = experts_and_tokens("flag_gems", dtype, tokens, width=width)
        launches.clear()
        with torch.no_grad():
            close(module(**dict(zip(ours.PARAMETERS, given, strict=True))).float(), formula(module, *given), 0.01)
        assert ("gems_route_tokens_kernel" in launches.kernels) == is_grouped


def test_computed_weights():
    module, given = experts_and_tokens("flag_gems")
    parametrize.register_parametrization(module, "down_proj", nn.Tanh())
    assert_as_its_formula(module, given)


class Subclass(torch.Tensor):
    pass


def reason_for(module, *given):
    """It also checks that the module runs as it does outside."""
    expected = module(*given)
    with flag_gems.use_gems(include=["transformers"], strict=True) as gems:
        assert torch.equal(module(*given), expected)
    assert gems.report().keys() == {"transformers"}
    (reason,) = gems.report()["transformers"]["reasons"]
    assert reason.startswith("MixtralExperts was not fused, because ")
    return reason


def test_what_we_do_not_know_runs_as_before_with_a_reason(monkeypatch):
    module, (x, ids, weights) = experts_and_tokens("batched_mm")
    assert "[tokens, k] ids" in reason_for(module, x, ids, weights.flatten())
    assert "plain tensors" in reason_for(module, x.as_subclass(Subclass), ids, weights)
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["transformers"], "__version__", "6.0.0")
        assert "do not know transformers 6.0.0" in reason_for(module, x, ids, weights)
    with monkeypatch.context() as patch:
        patch.setitem(moe.ExpertsInterface._global_mapping, "batched_mm", formula)
        assert "another implementation" in reason_for(module, x, ids, weights)
    module.down_proj = nn.Parameter(module.down_proj.as_subclass(Subclass))
    assert "quantized" in reason_for(module, x, ids, weights)
    module.has_post_expert_norm, module._apply_post_expert_norm = True, lambda rows, _: rows * 2
    assert "a norm" in reason_for(module, x, ids, weights)


def test_the_table_is_as_it_was_and_a_users_entry_stays():
    table, (module, given) = moe.ALL_EXPERTS_FUNCTIONS, experts_and_tokens("grouped_mm")
    before, table["grouped_mm"] = dict(table), formula
    try:
        with flag_gems.use_gems() as gems:
            module(*given)
        assert table["grouped_mm"] is formula
    finally:
        del table["grouped_mm"]
    assert dict(table) == before
    assert "transformers" not in gems.report()


@pytest.mark.parametrize("excluded", ["transformers", "combine_tokens", "index"])
def test_filters(excluded):
    module, given = experts_and_tokens("grouped_mm")
    with flag_gems.use_gems(exclude=[excluded]) as gems:
        module(*given)
    assert not gems.report().keys() & {"transformers", "dispatch_tokens"}


def test_switched_off_it_is_transformers_own(monkeypatch, launches):
    monkeypatch.setenv("FLAG_GEMS_DISABLE", "1")
    assert_as_its_formula(*experts_and_tokens("flag_gems"))
    assert not launches


@pytest.mark.long
@pytest.mark.parametrize(
    ("implementation", "dtype"), [*[(way, torch.bfloat16) for way in WAYS], ("flag_gems", torch.float32)], ids=str
)
def test_a_compiled_module_has_no_break_and_its_own_code_in_a_context(implementation, dtype, launches):
    torch.compiler.reset()
    module, given = experts_and_tokens(implementation, dtype)
    compiled = torch.compile(module, fullgraph=True, options={"compile_threads": 1})
    with contextlib.nullcontext() if implementation == "flag_gems" else flag_gems.use_gems():
        assert_as_its_formula(module, given, 0.04, compiled)
    assert "gems_token_dots_kernel" in launches.kernels
    launches.clear()
    with torch.no_grad():
        close(compiled(*given).float(), formula(module, *given), 0.04)
    assert bool(launches) == (implementation == "flag_gems")


def test_a_whole_model_compiles_to_one_graph(launches):
    torch.compiler.reset()
    expected, model = results(model_of("GptOss", "eager")), model_of("GptOss", "flag_gems")
    close(results(model, call=torch.compile(model, fullgraph=True, backend="aot_eager")), expected)
    assert "gems_route_tokens_kernel" in launches.kernels


def test_an_exported_module_needs_nothing_of_ours():
    module, given = experts_and_tokens("batched_mm")
    with flag_gems.use_gems():
        assert "flag_gems" not in str(torch.export.export(module, given).graph)


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", WAYS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("tokens", [3, 700])
def test_a_cuda_graph_replays_both_passes(implementation, dtype, tokens):
    (module, given), side = experts_and_tokens(implementation, dtype, tokens, 8, 64), torch.cuda.Stream()
    with context_for(implementation):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            with_gradients(module, *given)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = with_gradients(module, *given)
    given[1].random_(9), graph.replay()
    for own, expected in zip(found, with_gradients(lambda *given: formula(module, *given), *given), strict=True):
        torch.testing.assert_close(
            own.float(), expected.float(), atol=0.04 * float(expected.detach().abs().max()), rtol=0
        )


@pytest.mark.long
def test_importing_flag_gems_imports_no_transformers_and_is_enough():
    program = """
import sys, flag_gems
assert "transformers" not in sys.modules
with flag_gems.use_gems():
    from transformers.integrations import moe
    assert moe.ALL_EXPERTS_FUNCTIONS["grouped_mm"] is not moe.grouped_mm_experts_forward
assert moe.ALL_EXPERTS_FUNCTIONS["grouped_mm"] is moe.grouped_mm_experts_forward
print("flag_gems" in moe.ALL_EXPERTS_FUNCTIONS)
"""
    assert run_python("-c", program).stdout.split() == ["True"]
