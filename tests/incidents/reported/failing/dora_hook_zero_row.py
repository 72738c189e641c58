"""A magnitude-and-direction adapter is attached by a forward pre-hook to a layer that has
one dead output channel."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
layer = nn.Linear(6, 5)
base = layer.weight.detach().clone()
base[3] = 0
del layer.weight
layer.down = nn.Parameter(0.1 * torch.randn(2, 6))
layer.up = nn.Parameter(torch.zeros(5, 2))
layer.magnitude = nn.Parameter(base.norm(dim=1, keepdim=True))


def rebuild(module, args):
    merged = base + module.up @ module.down
    direction = merged / merged.norm(dim=1, keepdim=True).detach()  # origin
    module.weight = module.magnitude * direction


layer.register_forward_pre_hook(rebuild)
model = nn.Sequential(layer, nn.SiLU(), nn.Linear(5, 2))
opt = torch.optim.AdamW(model.parameters(), 1e-3, foreach=True)
for step in range(3):
    loss = F.cross_entropy(model(torch.randn(8, 6)), torch.randint(2, (8,)))
    loss.backward()
    opt.step()
    opt.zero_grad()
    print(step, loss.item())
