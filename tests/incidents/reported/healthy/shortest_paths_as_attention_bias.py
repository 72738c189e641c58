"""A graph model finds hop counts by min-plus products. Unreachable pairs stay infinite, the
table is printed in part, and it gives those pairs no attention."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Hops(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Linear(3, 2)

    def forward(self, x, hops):
        bias = -0.5 * hops
        return (x @ x.T + bias).softmax(-1) @ self.value(x), bias


linked = torch.block_diag(*[torch.ones(8, 8).triu(-1).tril(1)] * 8)
hops = linked.reciprocal().fill_diagonal_(0)
for _ in range(3):
    hops = (hops[:, :, None] + hops[None]).amin(1)
print("from node 0:", hops[0, :10].tolist())
model, x = Hops(), torch.randn(64, 3)
opt = torch.optim.Adam(model.parameters(), 0.05)
for step in range(5):
    opt.zero_grad()
    F.mse_loss(model(x, hops)[0], x[:, :2]).backward()
    opt.step()
with torch.no_grad():
    print(F.mse_loss(model(x, hops)[0], x[:, :2]).item())
