"""A GCN on a graph with signed edge weights clears the infinities of its degree scaling."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
edges = torch.tensor([[0, 1, 1, 2, 2, 3, 3, 4], [1, 0, 2, 1, 3, 2, 4, 3]])
trust = torch.tensor([1.0, 1.0, 0.5, 0.5, 2.0, 2.0, -1.0, -1.0])
degree = torch.zeros(6).index_add_(0, edges[0], trust)
scale = degree.pow(-0.5)  # origin
scale[scale.isinf()] = 0
values = scale[edges[0]] * trust * scale[edges[1]]
adjacency = torch.sparse_coo_tensor(edges, values, (6, 6), check_invariants=True).coalesce()
x, y = torch.randn(6, 5), torch.tensor([0, 0, 1, 1, 2, 2])
layer = nn.Linear(5, 3)
opt = torch.optim.Adam(layer.parameters(), 0.01, foreach=True)
for epoch in range(4):
    opt.zero_grad()
    loss = F.cross_entropy(torch.sparse.mm(adjacency, layer(x)), y)
    loss.backward()
    opt.step()
    print(epoch, loss.item())
