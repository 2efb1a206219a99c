"""Run by torchrun: data-parallel and sharded training under `use_gems()` against native training in one process."""

import copy

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import flag_gems


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(12, 8), nn.Linear(8, 12)

    def forward(self, tokens):
        return -self.head(self.embedding(tokens)).log_softmax(-1).gather(2, tokens[..., None]).mean()


class SparseModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(12, 8, sparse=True)
        self.head = flag_gems.modules.BlockSparseLinear.from_dense(nn.Linear(8, 12), 4, sparsity=0.5)

    def forward(self, tokens):
        return self.head(self.bag(tokens)).square().mean()


class GraphModel(nn.Module):
    """Each row of tokens is a path through one graph."""

    def __init__(self):
        from torch_geometric.nn import GATConv, GATv2Conv, TransformerConv

        super().__init__()
        self.nodes = nn.Parameter(torch.randn(12, 4))
        self.layers = nn.ModuleList(kind(4, 2, heads=2) for kind in (GATConv, GATv2Conv, TransformerConv))

    def forward(self, tokens):
        x = self.nodes[tokens.flatten()]
        starts = torch.arange(len(x), device=x.device).view_as(tokens)[:, :-1].flatten()
        for layer in self.layers:
            x = layer(x, torch.stack([torch.cat([starts, starts + 1]), torch.cat([starts + 1, starts])]))
        return x.square().mean()


def train(model, tokens):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for _ in range(2):
        optimizer.zero_grad()
        model(tokens).backward()
        optimizer.step()
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


def pruned(seed, sparsity=0.5):
    torch.manual_seed(seed)
    return flag_gems.modules.BlockSparseLinear.from_dense(nn.Linear(16, 16, False, flag_gems.device), 4, sparsity)


def check_patterns(rank, mesh):
    x, ddp = torch.eye(16, device=flag_gems.device), nn.parallel.DistributedDataParallel
    for wrap in ddp, lambda layer: ddp(layer, broadcast_buffers=False), lambda layer: fully_shard(layer, mesh=mesh):
        torch.testing.assert_close(wrap(pruned(seed=rank))(x), pruned(seed=0)(x))
        with pytest.raises(RuntimeError, match="pruned a BlockSparseLinear differently"):
            wrap(pruned(seed=0, sparsity=0.25 * (1 + rank)))

    sharded = fully_shard(pruned(seed=0), mesh=mesh)
    sharded.load_state_dict(fully_shard(pruned(seed=1), mesh=mesh).state_dict())
    with pytest.raises(RuntimeError, match="before calling fully_shard"):
        sharded.load_state_dict(pruned(seed=2).state_dict())
    torch.testing.assert_close(sharded(x), pruned(seed=1)(x))

    wrapper = ddp(layer := pruned(seed=0))
    layer.load_state_dict(pruned(seed=1).state_dict())
    with pytest.raises(RuntimeError, match="Delete that wrapper"):
        layer.load_state_dict(pruned(seed=2, sparsity=0.25).state_dict())
    wrapper(x * rank).sum().backward()
    torch.testing.assert_close(layer.values.grad, torch.full_like(layer.values, 0.5))
    torch.testing.assert_close(layer(x), pruned(seed=1)(x))
    del wrapper
    layer.load_state_dict(pruned(seed=2, sparsity=0.25).state_dict())
    print(f"every pattern matches on rank {rank}", flush=True)


def main():
    distributed.init_process_group("nccl" if flag_gems.device == "cuda" else "gloo")
    rank, mesh = distributed.get_rank(), init_device_mesh(flag_gems.device, (2,))
    torch.manual_seed(0)
    model, tokens = Model().to(flag_gems.device), torch.randint(12, (4, 5)).to(flag_gems.device)
    expected, own_tokens = train(copy.deepcopy(model), tokens), tokens.chunk(2)[rank]

    def sharded(style):
        return lambda model: parallelize_module(model, mesh, {"embedding": style})

    ways = {
        "DDP": (nn.parallel.DistributedDataParallel, own_tokens),
        "FSDP2": (lambda model: fully_shard(model, mesh=mesh), own_tokens),
        "rows": (sharded(RowwiseParallel(input_layouts=Replicate())), tokens),
        "columns": (sharded(ColwiseParallel(output_layouts=Replicate())), tokens),
    }
    for name, (wrap, batch) in ways.items():
        with flag_gems.use_gems(strict=True) as gems:
            found = train(wrap(copy.deepcopy(model)), batch)
        torch.testing.assert_close(found, expected)
        assert {"embedding", "gather"} <= gems.report().keys()
        assert gems.report().keys() & {"embedding_backward", "embedding_dense_backward"}
        print(f"{name} matches on rank {rank}", flush=True)

    model = SparseModel().to(flag_gems.device)
    expected, gloo = train(copy.deepcopy(model), tokens), distributed.new_group(backend="gloo")  # NCCL sums no COO
    with flag_gems.use_gems(strict=True) as gems:
        found = train(nn.parallel.DistributedDataParallel(model, process_group=gloo), own_tokens)
    torch.testing.assert_close(found, expected)
    assert {"block_sparse_linear", "sparse_add"} <= gems.report().keys()
    print(f"sparse DDP matches on rank {rank}", flush=True)

    model = GraphModel().to(flag_gems.device)
    expected = train(copy.deepcopy(model), tokens)
    for wrap, _ in ways["DDP"], ways["FSDP2"]:
        with flag_gems.use_gems(strict=True) as gems:
            torch.testing.assert_close(train(wrap(copy.deepcopy(model)), own_tokens), expected)
        assert gems.report()["graph_attention"]["gems"] == 12
    print(f"attention matches on rank {rank}", flush=True)
    check_patterns(rank, mesh)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
