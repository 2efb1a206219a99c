"""Whole models with random weights and data. The tests run them small, and perf_models.py large."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional

import flag_gems

from .cases import randint, randn, zipf


@dataclass
class Task:
    model: nn.Module
    loss: Callable[[], torch.Tensor]

    def step(self, rate=0.01):
        """One step of plain SGD. The gradients stay for inspection."""
        self.model.zero_grad()
        loss = self.loss()
        loss.backward()
        trained = [parameter for parameter in self.model.parameters() if parameter.grad is not None]
        with torch.no_grad():
            torch._foreach_add_(trained, [parameter.grad for parameter in trained], alpha=-rate)
        return loss.detach()

    def gradients(self):
        return [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]


def graph_models():
    try:
        return pytest.importorskip("torch_geometric.nn.models")
    except AttributeError as error:
        if hasattr(torch.jit, "script"):
            raise
        pytest.skip(f"this PyTorch Geometric needs an older torch: {error}")


def language_model(kind, vocabulary, width, layers, batch, length, dtype=torch.float32):
    transformers = pytest.importorskip("transformers")
    heads, no_tokens = max(width // 64, 2), {"bos_token_id": None, "eos_token_id": None}
    if kind == "gpt2":
        sizes = {"n_embd": width, "n_layer": layers, "n_head": heads, "n_positions": 2 * length}
        config = transformers.GPT2Config(vocab_size=vocabulary, **sizes, **no_tokens)
    else:
        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
        attention = {"num_attention_heads": heads, "num_key_value_heads": heads // 2}
        config = transformers.MixtralConfig(vocab_size=vocabulary, **sizes, **attention, **no_tokens)
    model = transformers.AutoModelForCausalLM.from_config(config).to(flag_gems.device, dtype)
    tokens = zipf(vocabulary, batch * length).view(batch, length)
    return Task(model, lambda: model(tokens, labels=tokens).loss)


def graph_network(kind, nodes, edges, width, classes=8):
    """`kind` names a model of PyTorch Geometric. The number of edges that arrive at a node is skewed."""
    options = {"heads": 4} if kind == "GAT" else {}
    model = getattr(graph_models(), kind)(width, width, num_layers=3, out_channels=classes, **options).to(
        flag_gems.device
    )
    features, labels = randn(nodes, width, dtype=torch.float32), randint(classes, nodes)
    graph = torch.stack([randint(nodes, edges), zipf(nodes, edges)])
    return Task(model, lambda: functional.cross_entropy(model(features, graph), labels))


class Recommender(nn.Module):
    """In the manner of DLRM: pooled embeddings and dense features meet in pairwise dot products."""

    def __init__(self, tables, rows, width, dense_features):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum") for _ in range(tables))
        self.bottom = nn.Sequential(nn.Linear(dense_features, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
        self.register_buffer("pairs", torch.tril_indices(tables + 1, tables + 1, -1))
        self.top = nn.Sequential(nn.Linear(width + self.pairs.shape[1], 4 * width), nn.ReLU(), nn.Linear(4 * width, 1))

    def forward(self, dense, indices, offsets):
        dense = self.bottom(dense)
        vectors = torch.stack([dense, *[bag(index, offsets) for bag, index in zip(self.bags, indices, strict=True)]], 1)
        products = (vectors @ vectors.mT / vectors.shape[-1])[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], 1)).squeeze(1)


def recommender(tables, rows, width, batch, bag_length):
    model, dense = Recommender(tables, rows, width, 13).to(flag_gems.device), randn(batch, 13, dtype=torch.float32)
    indices, clicks = [zipf(rows, batch * bag_length) for _ in range(tables)], randint(2, batch).float()
    offsets = torch.arange(batch, device=flag_gems.device) * bag_length
    return Task(model, lambda: functional.binary_cross_entropy_with_logits(model(dense, indices, offsets), clicks))


def pruned_mlp(widths, block, batch, as_bsr):
    """Frozen weights with a quarter of their blocks kept, and biases to train. Native can train only the dense form."""
    layers = [nn.Linear(*sides, device=flag_gems.device) for sides in itertools.pairwise(widths)]
    for layer in layers:
        kept = randint(4, layer.out_features // block, layer.in_features // block) == 0
        weight = layer.weight.detach() * kept.repeat_interleave(block, 0).repeat_interleave(block, 1)
        layer.weight = nn.Parameter(weight.to_sparse_bsr(block) if as_bsr else weight, requires_grad=False)
    model = nn.Sequential(*[module for layer in layers for module in (layer, nn.GELU())][:-1])
    inputs, targets = (randn(*batch, width, dtype=torch.float32) for width in (widths[0], widths[-1]))
    return Task(model, lambda: functional.mse_loss(model(inputs), targets))
