"""Run by torchrun, with a folder. It saves a checkpoint there, or resumes from the one that it finds."""

import contextlib
import copy
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_module
from torch.nn.parallel import DistributedDataParallel

import flag_gems
from flag_gems import optim
from flag_gems.modules import EmbeddingBagCollection

from .twins import DEVICE, NAME, Batch, bag, close, mixed_bags


class Model(nn.Module):
    """One of its tables has fewer rows than there are ranks. The per-sample weights come from a dense layer."""

    def __init__(self):
        super().__init__()
        self.tables = EmbeddingBagCollection.from_modules([*mixed_bags(), bag(1, 4)])
        self.gate, self.head = nn.Linear(1, 1, device=DEVICE), nn.Linear(36, 1, device=DEVICE)

    def forward(self, ids, offsets, weights):
        weights = [None if own is None else self.gate(own[:, None])[:, 0] for own in weights]
        return self.head(self.tables(ids, offsets, weights)).square().sum()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same(model, reference):
    for ours, expected in zip(model.parameters(), reference.parameters(), strict=True):
        close(whole(ours), expected)


def train(model, optimizer, seed, is_alone):
    """Each rank has a batch of its own size, and the second has none. One process alone takes their mean."""
    torch.manual_seed(seed)
    tables, ranks = getattr(model, "module", model).tables, distributed.get_world_size()
    batches = [Batch.drawn(tables, size, weighted=True) for size in (3, 0, 2)[seed % 2 :][:ranks] + (1,) * ranks][
        :ranks
    ]
    scaler = torch.amp.GradScaler(DEVICE, 8)
    for batch in batches if is_alone else [batches[distributed.get_rank()]]:
        scaler.scale(model(*batch) / (ranks if is_alone else 1)).backward()
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    optimizer.zero_grad()
    return whole(norm)


def in_fsdp(model, mesh):
    return fully_shard(model, mesh=mesh, ignored_params=set(model.tables.parameters()))


def check_training(mesh):
    plain = flag_gems.use_gems(exclude=[NAME])
    for wrap, kind, options, engine in (
        (lambda model, _: DistributedDataParallel(model), optim.Adagrad, {"eps": 0.1}, contextlib.nullcontext()),
        (in_fsdp, optim.SGD, {"momentum": 0.5}, plain),
    ):
        torch.manual_seed(0)
        model = copy.deepcopy(reference := Model())
        model.tables[0].weight.data += distributed.get_rank()  # which the first rank's values replace
        model.tables.shard(mesh)
        model = wrap(model, mesh)
        optimizers = [kind(own.parameters(), lr=0.1, **options) for own in (model, reference)]
        for seed in range(2):
            with engine:
                norm = train(model, optimizers[0], seed, False)
            with plain:
                close(norm, train(reference, optimizers[1], seed, True))
        assert_same(model, reference)


def check_checkpoints(mesh, folder):
    """The first run's ranks all train on one batch, so that any number of them gives the same model."""
    for kind in optim.SparseAdam, optim.RowwiseAdagrad:
        torch.manual_seed(0)
        reference = EmbeddingBagCollection([(7, 4), (2, 8)], "sum", device=DEVICE)
        batch, path = Batch.drawn(reference), folder / kind.__name__
        resumes = path.exists()
        distributed.barrier()
        layer = EmbeddingBagCollection([(7, 4), (2, 8)], "sum", device="meta") if resumes else copy.deepcopy(reference)
        optimizers = [kind(own.parameters(), lr=0.1) for own in (layer.shard(mesh), reference)]

        def step(own, optimizer, batch=batch):
            own(*batch).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        step(reference, optimizers[1])
        if not resumes:
            step(layer, optimizers[0])
        state = dict(zip(("model", "optimizer"), get_state_dict(layer, optimizers[0]), strict=True))
        (checkpoint.load if resumes else checkpoint.save)(state, checkpoint_id=path)
        set_state_dict(layer, optimizers[0], model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        step(layer, optimizers[0]), step(reference, optimizers[1])
        assert_same(layer, reference)
    print("resumed" if resumes else "saved", flush=True)


def check_new_tables(mesh):
    torch.manual_seed(0)
    layer = EmbeddingBagCollection([(600, 4)], padding_idx=599, device="meta", dtype=torch.bfloat16).shard(mesh)
    for _ in range(2):
        local, table = layer[0].weight.to_local(), whole(layer[0].weight).float()
        assert local.untyped_storage().nbytes() == 600 // mesh.size() * 4 * 2
        assert len(table.unique(dim=0)) == 600
        assert 0.9 < table.std() < 1.1
        assert not table[599].any()
        layer.reset_parameters()
    assert layer(*Batch.drawn(layer)).dtype == torch.bfloat16


def check_gradients(mesh):
    rank, layer = distributed.get_rank(), EmbeddingBagCollection([(4, 2)], "sum", device=DEVICE).shard(mesh)
    table, ids = layer[0].weight, [torch.tensor([[rank, 3]], device=DEVICE)]
    expected = torch.tensor([1.0] * mesh.size() + [0] * (3 - mesh.size()) + [mesh.size()], device=DEVICE) / mesh.size()
    close(whole(torch.autograd.grad(layer(ids).sum(), table)[0])[:, 0], expected)
    (layer(ids).sum() + table.sum().full_tensor()).backward()
    close(whole(table.grad.to_dense())[:, 0], expected + 1)
    close(table.grad.norm(1), 2 * (expected + 1).sum())
    with pytest.raises(NotImplementedError, match="no sparse form"):
        table.grad.to_sparse()

    table.grad, before, scaler = None, whole(table).clone(), torch.amp.GradScaler(DEVICE)
    scaler.scale(layer(ids).sum() * (torch.inf if rank == 0 else 1)).backward()
    scaler.step(optim.SGD([table]))
    close(whole(table), before, 0)


def check_refusals(mesh):
    def new():
        return nn.ModuleList([EmbeddingBagCollection([(4, 2)], "sum", device=DEVICE), nn.Linear(1, 1, device=DEVICE)])

    is_last, ids = distributed.get_rank() == mesh.size() - 1, torch.tensor([0], device=DEVICE)
    offsets, (layer, _) = ids.new_tensor([0, 1]), new()
    early, tied = [own.Adagrad(layer.parameters()) for own in (optim, torch.optim)], layer[0].weight
    layer.shard(mesh)(ids, offsets).sum().backward()
    for optimizer in early:
        with pytest.raises(RuntimeError, match="after calling shard"):
            optimizer.step()
    with pytest.raises(RuntimeError, match="Tie their weights"):
        tied.sum().backward()
    with pytest.raises(RuntimeError, match="not sharded yet"):
        layer.shard(mesh)
    with pytest.raises(IndexError, match=f"ids of rank {mesh.size() - 1}"):
        layer(ids + 4 * is_last, offsets)
    with pytest.raises(RuntimeError, match="offsets must rise"):
        layer(ids, offsets + is_last)
    if mesh.size() > 1:
        with pytest.raises(RuntimeError, match="all ranks or none"):
            layer(ids, offsets, ids.float() if is_last else None)
    with pytest.raises(RuntimeError, match=r"split as shard\(\) splits"):
        distribute_module(new()[0], mesh)(ids, offsets)
    with pytest.raises(ValueError, match="one dimension"):
        new()[0].shard(init_device_mesh(DEVICE, (mesh.size(), 1)))
    with pytest.raises(RuntimeError, match=r"Call shard\(mesh\)"):
        DistributedDataParallel(new())
    with pytest.raises(RuntimeError, match="keep them out of DDP and FSDP"):
        fully_shard(new()[0], mesh=mesh)(ids, offsets).sum().backward()


def main():
    distributed.init_process_group(backend := "nccl" if DEVICE == "cuda" else "gloo")
    mesh = init_device_mesh(DEVICE, (distributed.get_world_size(),))
    check_training(mesh)
    check_checkpoints(mesh, Path(sys.argv[1]))
    check_new_tables(mesh)
    check_gradients(mesh)
    check_refusals(mesh)
    print(f"all hold with {backend}", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
