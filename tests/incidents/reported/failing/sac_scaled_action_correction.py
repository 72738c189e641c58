"""A squashed Gaussian actor is moved to a task whose torque limit is 2 rather than 1."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
actor, critic = nn.Linear(3, 2), nn.Linear(4, 1).requires_grad_(False)
log_alpha = torch.zeros((), requires_grad=True)
opt_actor = torch.optim.Adam(actor.parameters(), 3e-3)
opt_alpha = torch.optim.Adam([log_alpha], 3e-3)


def act(obs, limit):
    mean, spread = actor(obs).chunk(2, -1)
    policy = torch.distributions.Normal(mean, F.softplus(spread) + 1e-3)
    raw = policy.rsample()
    action = limit * raw.tanh()
    squash = torch.log(1 + 1e-6 - action * action)  # origin
    return action, policy.log_prob(raw) - squash


for limit in [1.0] * 4 + [2.0] * 4:
    obs = torch.randn(16, 3)
    action, logp = act(obs, limit)
    opt_alpha.zero_grad()
    (-log_alpha * (logp.detach() - 1).mean()).backward()
    opt_alpha.step()
    opt_actor.zero_grad()
    (log_alpha.detach().exp() * logp - critic(torch.cat([obs, action], 1))).mean().backward()
    opt_actor.step()
    print(limit, log_alpha.item())
