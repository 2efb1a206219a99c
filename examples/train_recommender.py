"""Trains a click model with three embedding tables, on random data.

On several GPUs, run it as: torchrun --nproc-per-node=2 examples/train_recommender.py
With no GPU, put TRITON_INTERPRET=1 before either command.
"""

import os

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh

import flag_gems
from flag_gems.modules import EmbeddingBagCollection

device, ranks = flag_gems.device, int(os.environ.get("WORLD_SIZE", 0))  # which torchrun sets
items, users, history = (1_000_000, 16_384, 40) if device == "cuda" else (50, 16, 3)
sizes = [(items, 32), (items // 10, 16), (5, 8)]  # the rows and the width of each table


class ClickModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # On the meta device the tables take no memory until they are sharded.
        self.tables = EmbeddingBagCollection(sizes, mode="mean", device="meta" if ranks else device)
        self.head = nn.Linear(sum(width for _, width in sizes), 1, device=device)

    def forward(self, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return self.head(self.tables(ids, offsets))


mesh = init_device_mesh(device, (ranks,)) if ranks else None  # which also gives each rank its GPU
rank = mesh.get_local_rank() if mesh else 0
torch.manual_seed(rank)
model = ClickModel()
if mesh:
    model.tables.shard(mesh)
    model = nn.parallel.DistributedDataParallel(model)  # for the head; it leaves sharded tables alone
optimizer = flag_gems.optim.Adagrad(model.parameters(), lr=0.05)

# Each rank has a batch of its own. Its ids lie end to end, table by table, and the offsets say where each bag begins.
ids = torch.cat([torch.randint(rows, (users * history,), device=device) for rows, _ in sizes])
offsets = torch.arange(len(sizes) * users + 1, device=device) * history
clicked = torch.rand(users, 1, device=device).round()

lines = [f"{users} users with {history} ids in each table, on {device}"]
with flag_gems.use_gems() as gems:  # the tables need no context, but it counts their calls
    for step in range(5):
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(model(ids, offsets), clicked)
        loss.backward()
        optimizer.step()
        lines.append(f"step {step}: loss {loss.item():.4f}")
if rank == 0:
    print(*lines, gems.report(), sep="\n")
if mesh:
    distributed.destroy_process_group()
