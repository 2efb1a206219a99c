"""Models of transformers that gain: compiled training, and a layer of experts while it decodes."""

import functools
from dataclasses import replace

import pytest
import torch

from . import models
from .cases import randn
from .perf_models import ModelCase, training

# Experts, those of a token, the width, an expert's width, the vocabulary, the batch and the length. The layers are
# those of Qwen3-30B-A3B, and the vocabulary is cut in proportion to their number.
QWEN, SMALL_QWEN = (128, 8, 2048, 768, 6400, 4, 2048), (4, 2, 16, 8, 50, 1, 4)


def qwen_task(dtype, experts, chosen, width, inner, vocabulary, batch, length):
    task = models.on_random_tokens(
        models.qwen_moe(experts, chosen, width, inner, vocabulary, dtype), batch, length, length
    )
    return task, f"2 layers of width {width}, {chosen} of {experts} experts, {batch}x{length} tokens"


def t5_task(dtype, width, vocabulary, batch, length):
    task = models.on_random_tokens(models.t5(width, vocabulary, dtype), batch, length, length // 4)
    return task, f"2 and 2 layers of width {width}, {batch}x{length} tokens"


@pytest.mark.parametrize("name", ["Qwen3", "T5"])
def test_compiled_training(bench, name):
    """Both sides are compiled."""
    make, spec, small = {
        "Qwen3": (qwen_task, QWEN, SMALL_QWEN),
        "T5": (t5_task, (768, 32_128, 8, 1024), (16, 50, 1, 4)),
    }[name]

    def case(dtype, *sizes):
        task, note = make(dtype, *sizes)
        return training(replace(task, loss=models.compile_without_threads(task.loss)), note)

    bench.run(name, case, {torch.bfloat16: [spec]}, small=[small], mode="operator", title=f"{name} training, compiled")


@pytest.mark.parametrize("mode", ["operator", "cudagraph"])
def test_experts_while_decoding(bench, mode):
    """With their router. PyTorch's side is `batched_mm`, and the rival `grouped_mm`."""
    model_of = functools.cache(models.qwen_moe)

    def case(dtype, experts, chosen, width, inner, tokens):
        model, x = model_of(experts, chosen, width, inner, 50, dtype), randn(tokens, 1, width, dtype=dtype)

        @torch.no_grad()
        def run(implementation):
            model.config._experts_implementation = implementation  # its setter takes longer than the layer
            return [block(x)]

        block = model.model.layers[0].mlp
        batched, grouped = (
            ModelCase(functools.partial(run, own), shows_memory=False) for own in ("batched_mm", "grouped_mm")
        )
        return replace(batched, rival=grouped, note=f"a batch of {tokens}")

    specs = {torch.bfloat16: [(*QWEN[:4], tokens) for tokens in (1, 16, 64)]}
    title = "Qwen3's experts, " + ("by the wall" if mode == "operator" else "in a CUDA graph")
    bench.run("experts", case, specs, small=[(*SMALL_QWEN[:4], 2)], mode=mode, title=title)
