"""Prunes a network's weakest blocks, and trains the kept ones to make up for it. The layers need no context.

With no GPU, run it as: TRITON_INTERPRET=1 python examples/finetune_pruned.py
"""

import torch
from torch import nn

import flag_gems
from flag_gems.modules import BlockSparseLinear

device = flag_gems.device
width, block, tokens = (4096, 64, 4096) if device == "cuda" else (64, 16, 16)
print(f"two layers of width {width}, in blocks of {block}, on {device}")

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)).to(device)
inputs = torch.randn(tokens, width, device=device)
targets = model(inputs).detach()

for place in 0, 2:
    model[place] = BlockSparseLinear.from_dense(model[place], block, sparsity=0.75)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.5 / width)

with flag_gems.use_gems() as gems:  # only for the report
    for step in range(5):
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = nn.functional.mse_loss(model(inputs).float(), targets)
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")
print(gems.report())
