"""A GAN cleans every parameter gradient with nan_to_num in a hook, as large GAN trainers do.
Its diversity term has a NaN gradient for a noise scale that sits at zero."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
gen, critic = nn.Linear(3, 2), nn.Linear(2, 1)
gen.noise = nn.Parameter(torch.zeros(2))
model = nn.ModuleList([gen, critic])
for p in model.parameters():
    p.register_hook(lambda g: g.nan_to_num(0.0, 1e4, -1e4))
opt_g, opt_c = (torch.optim.Adam(m.parameters(), 0.01) for m in model)
for step in range(8):
    fake = gen(torch.randn(16, 3)) + gen.noise * torch.randn(16, 2)
    loss = F.softplus(critic(fake.detach())) + F.softplus(-critic(torch.randn(16, 2) + 1))
    opt_c.zero_grad()
    loss.mean().backward()
    opt_c.step()
    opt_g.zero_grad()
    (F.softplus(-critic(fake)).mean() - 0.01 * gen.noise.square().sum().sqrt()).backward()
    opt_g.step()
    print(step, loss.mean().item(), gen.noise.tolist())
