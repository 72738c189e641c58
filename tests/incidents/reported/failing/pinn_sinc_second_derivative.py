"""A PINN multiplies its network by a sinc envelope to meet the boundary conditions. The finer
grid has a point exactly at zero."""
import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
opt = torch.optim.Adam(net.parameters(), 1e-3)
for n in (8, 8, 8, 17, 17):
    x = torch.linspace(-1, 1, n)[:, None].requires_grad_()
    envelope = torch.sinc(x)  # origin
    u = envelope * net(x)
    (du,) = torch.autograd.grad(u.sum(), x, create_graph=True)  # also origin
    (ddu,) = torch.autograd.grad(du.sum(), x, create_graph=True)
    loss = (ddu + 1).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(n, loss.item())
