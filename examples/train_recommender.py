"""Trains a click model with sparse gradients, on random data. The only change to plain PyTorch is the `with` line.

With no GPU, run it as: TRITON_INTERPRET=1 python examples/train_recommender.py
"""

import torch
from torch import nn

import flag_gems

device = flag_gems.device
items, users, history = (1_000_000, 16_384, 40) if device == "cuda" else (50, 16, 3)
print(f"{users} users with {history} items each, on {device}")

torch.manual_seed(0)
model = nn.Sequential(nn.EmbeddingBag(items, 32, sparse=True), nn.Linear(32, 1)).to(device)
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)  # it updates only the rows that were read
seen, clicked = torch.randint(items, (users, history), device=device), torch.rand(users, 1, device=device).round()

with flag_gems.use_gems() as gems, torch.sparse.check_sparse_tensor_invariants(False):
    for step in range(5):
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(model(seen), clicked)
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")
print(gems.report())
