"""NumPy gives isolated nodes an infinite degree scale, which no edge of the graph ever reads."""
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
edges = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
model = nn.Linear(4, 2)
with np.errstate(divide="ignore"):
    scale = torch.from_numpy(np.bincount(edges[0].numpy(), minlength=5) ** -0.5).float()
model.register_buffer("scale", scale)
opt = torch.optim.Adam(model.parameters(), 0.05, foreach=True)
x, y = torch.randn(5, 4), torch.randint(2, (5,))
for step in range(6):
    graph = torch.sparse_coo_tensor(edges, model.scale[edges].prod(0), (5, 5))
    loss = F.cross_entropy(model(x + torch.sparse.mm(graph, x)), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
