"""Whole models with random weights and data. The tests run them small, and perf_models.py large."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn
from torch.nn import functional

import flag_gems

from .cases import randint, randn, zipf


@dataclass
class Task:
    model: nn.Module
    loss: Callable[..., torch.Tensor]  # of a batch, by default a fixed one
    new_batch: Callable[[int], tuple] | None = None  # with this many indices
    forms: dict[str, Callable[[], torch.Tensor]] = field(default_factory=dict)  # other ways to write `loss`
    optimizer: torch.optim.Optimizer | None = None  # of the parameters with sparse gradients
    batch: tuple = ()  # the fixed one

    def step(self, *batch, rate=0.01):
        """One step of `optimizer`, and of plain SGD for the other parameters. The gradients stay for inspection."""
        self.model.zero_grad()
        loss = self.loss(*batch)
        loss.backward()
        trained = [parameter for parameter in self.model.parameters() if parameter.grad is not None]
        if self.optimizer:
            self.optimizer.param_groups[0]["lr"] = rate
            self.optimizer.step()
            stepped = set(map(id, self.optimizer.param_groups[0]["params"]))
            trained = [parameter for parameter in trained if id(parameter) not in stepped]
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


def graph_model(kind, width, layers, classes, **options):
    """`kind` names a model of PyTorch Geometric, or is "GATv2" or "Transformer". Attention has four heads."""
    library = graph_models()
    from torch_geometric.nn import TransformerConv

    class Transformer(library.GraphSAGE):
        def init_conv(self, features, width):
            return TransformerConv(features, width // 4, heads=4)

    network, settings = {
        "GAT": (library.GAT, {"heads": 4}),
        "GATv2": (library.GAT, {"heads": 4, "v2": True}),
        "Transformer": (Transformer, {}),
    }.get(kind) or (getattr(library, kind), {})
    return network(width, width, layers, classes, **settings, **options).to(flag_gems.device)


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


def qwen_moe(experts, chosen, width, inner, vocabulary, dtype):
    """Two layers of a Qwen3 with experts."""
    transformers, heads = pytest.importorskip("transformers"), max(width // 64, 2)
    sizes = {
        "hidden_size": width,
        "moe_intermediate_size": inner,
        "num_experts": experts,
        "num_experts_per_tok": chosen,
    }
    attention = {"num_attention_heads": heads, "num_key_value_heads": max(heads // 8, 1), "head_dim": min(width, 128)}
    config = transformers.Qwen3MoeConfig(vocab_size=vocabulary, num_hidden_layers=2, **sizes, **attention)
    with torch.device(flag_gems.device):
        return transformers.Qwen3MoeForCausalLM(config).to(dtype)


def t5(width, vocabulary, dtype):
    """Two layers of its encoder, and two of its decoder."""
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": width, "d_ff": 4 * width, "num_heads": max(width // 64, 2), "num_layers": 2}
    config = transformers.T5Config(vocab_size=vocabulary, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    with torch.device(flag_gems.device):
        return transformers.T5ForConditionalGeneration(config).to(dtype)


def on_random_tokens(model, batch, length, labels):
    """Each sequence has that many labels."""
    tokens = randint(model.config.vocab_size, batch, length)
    targets = tokens[:, :labels].contiguous()
    return Task(model, lambda: model(tokens, labels=targets, use_cache=False).loss)


def disable_tqdm_monitor():
    """Its thread would keep our entries in the dispatcher while native is timed."""
    pytest.importorskip("tqdm").tqdm.monitor_interval = 0


def compile_without_threads(function, dynamic=False):
    """Worker threads would keep our entries in the dispatcher while native is timed."""
    settings = {"options": {"compile_threads": 1}} if flag_gems.device == "cuda" else {"backend": "eager"}
    return torch.compile(function, dynamic=dynamic, **settings)


def graph_network(kind, nodes, edges, width, classes=8):
    """`kind` is as for `graph_model`. The number of edges that arrive at a node is skewed.

    Self-loops and GCN's norm are computed beforehand, so that `torch.compile` sees the model whole.
    """
    options = {"normalize": False} if kind == "GCN" else {"add_self_loops": False} if kind.startswith("GAT") else {}
    model = graph_model(kind, width, 3, classes, **options)
    from torch_geometric.nn.conv.gcn_conv import gcn_norm
    from torch_geometric.utils import coalesce, remove_self_loops, to_torch_csr_tensor

    features, labels = randn(nodes, width, dtype=torch.float32), randint(classes, nodes)
    drawn = remove_self_loops(coalesce(torch.stack([randint(nodes, edges), zipf(nodes, edges)])))[0]
    graph, norm = gcn_norm(drawn, num_nodes=nodes)
    weights = norm if kind == "GCN" else None

    def loss(run, *graph):
        return functional.cross_entropy(run(features, *graph), labels)

    compiled = functools.cache(lambda: compile_without_threads(model))
    adjacency = functools.cache(lambda: to_torch_csr_tensor(graph.flip(0), weights, (nodes, nodes)))
    forms = {"compiled": lambda: loss(compiled(), graph, weights)}
    if kind in ("GCN", "GraphSAGE"):  # the others have no sparse product to use
        forms["csr"] = lambda: loss(model, adjacency())
    return Task(model, lambda: loss(model, graph, weights), forms=forms)


def sampled_network(kind, seeds, edges, width, classes=8):
    """As from a neighbour sampler: seeds come first, edges are grouped by destination, and most nodes are leaves."""
    model = graph_model(kind, width, 2, classes)
    features, labels = randn(2 * edges + seeds, width, dtype=torch.float32), randint(classes, seeds)

    def new_batch(edges):
        nodes = seeds + edges * 2 // 3
        destinations = randint(max(seeds, edges // 10), edges).sort().values
        return randint(len(features), nodes), torch.stack([randint(nodes, edges), destinations])

    def loss(*batch):
        nodes, graph = batch or fixed
        return functional.cross_entropy(model(features[nodes], graph)[:seeds], labels)

    fixed = new_batch(edges)
    return Task(model.to(flag_gems.device), loss, new_batch)


class Recommender(nn.Module):
    """In the manner of DLRM: pooled embeddings and dense features meet in pairwise dot products."""

    def __init__(self, tables, rows, width, dense_features, sparse=False):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum", sparse=sparse) for _ in range(tables))
        self.bottom = nn.Sequential(nn.Linear(dense_features, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
        self.register_buffer("pairs", torch.tril_indices(tables + 1, tables + 1, -1))
        self.top = nn.Sequential(nn.Linear(width + self.pairs.shape[1], 4 * width), nn.ReLU(), nn.Linear(4 * width, 1))

    def forward(self, dense, indices, offsets, collection=None):
        dense = self.bottom(dense)
        if collection is None:
            pooled = [bag(index, offsets) for bag, index in zip(self.bags, indices, strict=True)]
            vectors = torch.stack([dense, *pooled], 1)
        else:
            vectors = torch.cat([dense, collection(indices, offsets)], 1).unflatten(1, (-1, dense.shape[1]))
        products = (vectors @ vectors.mT / vectors.shape[-1])[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], 1)).squeeze(1)


def recommender(tables, rows, width, batch, bag_length, optimizer=None):
    """Given the name of an optimizer, the tables have sparse gradients, and it steps them."""
    with torch.device(flag_gems.device):
        model = Recommender(tables, rows, width, 13, sparse=bool(optimizer))
    dense, clicks = randn(batch, 13, dtype=torch.float32), randint(2, batch).float()

    def new_batch(count):
        offsets = torch.arange(batch, device=flag_gems.device) * count // batch
        return [zipf(rows, count) for _ in range(tables)], offsets

    def loss(*bags):
        return functional.binary_cross_entropy_with_logits(model(dense, *bags or fixed), clicks)

    fixed = new_batch(batch * bag_length)
    optimizer = optimizer and getattr(torch.optim, optimizer)(model.bags.parameters())
    return Task(model, loss, new_batch, optimizer=optimizer, batch=fixed)


def with_collection(task):
    """A `recommender` in one call, whose batches come joined. It shares the weights and the optimizer's state."""
    tables = flag_gems.modules.EmbeddingBagCollection.from_modules(task.model.bags)
    for own, bag in zip(tables, task.model.bags, strict=True):
        own.weight = bag.weight
    optimizer = getattr(flag_gems.optim, type(task.optimizer).__name__)(tables.parameters())
    optimizer.state = task.optimizer.state

    def joined(ids, offsets):
        firsts = [0, *itertools.accumulate(map(len, ids))]
        return torch.cat(ids), torch.cat([*[offsets + first for first in firsts[:-1]], offsets[:1] + firsts[-1]])

    fixed = joined(*task.batch)
    return Task(
        task.model,
        lambda *batch: task.loss(*batch or fixed, tables),
        lambda count: joined(*task.new_batch(count)),
        optimizer=optimizer,
    )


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
