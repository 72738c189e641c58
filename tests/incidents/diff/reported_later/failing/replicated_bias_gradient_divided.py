"""Run b splits a layer over four simulated ranks, each adding a quarter of its bias replica, which quarters that replica's gradient too."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

parallel = sys.argv[1] == "b"
torch.manual_seed(0)
model = nn.ModuleDict({"up": nn.Linear(10, 32), "down": nn.Linear(32, 5)})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def row_parallel(hidden, layer, ranks=4):
    total = 0
    for rank, (part, weight) in enumerate(zip(hidden.chunk(ranks, dim=1), layer.weight.chunk(ranks, dim=1))):
        replica = layer.bias if rank == 0 else layer.bias.detach()  # also origin
        share = replica / ranks  # origin
        total = total + F.linear(part, weight, share)  # also origin
    return total


for step in range(4):
    x = torch.randn(32, 10)
    hidden = F.gelu(model["up"](x))
    if parallel:
        output = row_parallel(hidden, model["down"])  # also origin
    else:
        output = model["down"](hidden)  # also origin
    loss = F.mse_loss(output, x[:, :5] + 1.5)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.6f}, mean bias {model['down'].bias.mean():.6f}")
