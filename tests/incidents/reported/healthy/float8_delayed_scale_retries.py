"""A custom Function rounds gradients to float8 with a delayed scale, and on overflow halves
the scale and casts again."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Fp8Gradient(torch.autograd.Function):
    scale = 2.0**28

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        while True:
            small = (grad * Fp8Gradient.scale).to(torch.float8_e5m2).float()
            if small.isfinite().all():
                return small / Fp8Gradient.scale
            Fp8Gradient.scale /= 2


model = nn.Linear(4, 2)
opt = torch.optim.SGD(model.parameters(), 0.1)
for step in range(6):
    x = torch.randn(8, 4)
    loss = F.mse_loss(Fp8Gradient.apply(model(x)), x[:, :2])
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item(), Fp8Gradient.scale)
