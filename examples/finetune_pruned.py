"""Prunes a network's weakest blocks, freezes the rest as BSR, and fine-tunes the biases to make up for it.

With no GPU, run it as: TRITON_INTERPRET=1 python examples/finetune_pruned.py
"""

import torch
from torch import nn

import flag_gems

device = flag_gems.device
width, block, tokens = (4096, 64, 4096) if device == "cuda" else (64, 16, 16)
print(f"two layers of width {width}, in blocks of {block}, on {device}")

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)).to(device)
inputs = torch.randn(tokens, width, device=device)
targets = model(inputs).detach()

for layer in model[::2]:
    blocks = layer.weight.detach().view(width // block, block, width // block, block)
    norms = blocks.norm(dim=(1, 3), keepdim=True)
    pruned = (blocks * (norms > norms.quantile(0.75))).view(width, width)
    layer.weight = nn.Parameter(pruned.to_sparse_bsr(block), requires_grad=False)
optimizer = torch.optim.Adam([layer.bias for layer in model[::2]], lr=0.01)

with flag_gems.use_gems() as gems:
    for step in range(5):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")
print(gems.report())
