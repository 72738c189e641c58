"""A graph network aggregates with a dense normalised adjacency for a, and projects first and scatters along edges for b."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

by_edges = sys.argv[1] == "b"
torch.manual_seed(0)
links = torch.rand(30, 30) < 0.08
adjacency = (links | links.T | torch.eye(30, dtype=torch.bool)).float()
scale = adjacency.sum(dim=1).rsqrt()
x, labels = torch.randn(30, 10), torch.randint(0, 4, (30,))
layers = nn.ModuleList([nn.Linear(10, 16), nn.Linear(16, 4)])
optimizer = torch.optim.Adam(layers.parameters(), lr=0.02)


def convolve(layer, nodes):
    if by_edges:
        receiver, sender = adjacency.nonzero().unbind(dim=1)
        messages = F.linear(nodes, layer.weight)[sender] * (scale[receiver] * scale[sender])[:, None]
        return messages.new_zeros(30, layer.out_features).index_add(0, receiver, messages) + layer.bias
    return layer((scale[:, None] * adjacency * scale) @ nodes)


for step in range(5):
    loss = F.cross_entropy(convolve(layers[1], F.elu(convolve(layers[0], x))), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.7f}, weight norm {layers[0].weight.norm():.7f}")
