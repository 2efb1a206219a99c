"""Trains a graph network on a random graph. Inside the `with` block, each layer's read and sum are one operator.

It needs `pip install torch-geometric`.
With no GPU, run it as: TRITON_INTERPRET=1 python examples/train_graph_network.py
"""

import torch
from torch_geometric.nn import GraphSAGE

import flag_gems

device = flag_gems.device
nodes, edges, width = (170_000, 2_300_000, 128) if device == "cuda" else (20, 60, 8)
print(f"{nodes} nodes and {edges} edges, on {device}")

torch.manual_seed(0)
model = GraphSAGE(width, width, num_layers=2, out_channels=4).to(device)  # or torch.compile(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
features, edge_index = torch.randn(nodes, width, device=device), torch.randint(nodes, (2, edges), device=device)
labels = features[:, :4].argmax(1)

with flag_gems.use_gems() as gems:
    for step in range(5):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(features, edge_index), labels)
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")
print(gems.report())
