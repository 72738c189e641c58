"""A hand-written LARS computes 0/0 and x/0 trust ratios and selects 1 in their place."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Lars(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            params = group["params"]
            sizes = torch.stack(torch._foreach_norm(params))
            slopes = torch.stack(torch._foreach_norm([p.grad for p in params]))
            trust = torch.where((sizes > 0) & (slopes > 0), sizes / slopes, 1.0)
            for p, ratio in zip(params, trust.tolist()):
                p.add_(p.grad, alpha=-group["lr"] * ratio)


model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1))
nn.init.zeros_(model[2].weight)
opt = Lars(model.parameters(), {"lr": 0.02})
for step in range(6):
    x = torch.randn(16, 4)
    loss = F.mse_loss(model(x), x[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
