"""A WGAN-GP with a narrow ReLU critic and a hand-written norm in the gradient penalty."""
import torch
from torch import nn

torch.manual_seed(0)
gen = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1))
nn.init.constant_(critic[0].bias, -0.1)
opt_g = torch.optim.Adam(gen.parameters(), 1e-3, betas=(0.0, 0.9))
opt_c = torch.optim.Adam(critic.parameters(), 1e-3, betas=(0.0, 0.9))
for step in range(20):
    real, fake = torch.randn(16, 2), gen(torch.randn(16, 3))
    mixed = torch.lerp(real, fake.detach(), torch.rand(16, 1)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    length = slope.square().sum(1).sqrt()  # origin
    loss = critic(fake.detach()).mean() - critic(real).mean() + 10 * (length - 1).square().mean()
    opt_c.zero_grad()
    loss.backward()
    opt_c.step()
    opt_g.zero_grad()
    (-critic(fake).mean()).backward()
    opt_g.step()
    print(step, loss.item())
