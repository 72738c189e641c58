"""Interval-censored regression with torch.func: open intervals end at infinity, and a score
that is undefined for a constant group is averaged with NumPy's nanmean."""
import numpy as np
import torch
from torch import nn
from torch.func import functional_call, grad, vmap

torch.manual_seed(0)
model = nn.Linear(3, 1)
x = torch.randn(24, 3)
low = x[:, 0].floor().clamp(-1, 1)
high = torch.where(low == 1, torch.inf, low + 1)
low = torch.where(low == -1, -torch.inf, low)


def surprise(params, row, a, b):
    centre = functional_call(model, params, row)[0]
    return -(torch.sigmoid(b - centre) - torch.sigmoid(a - centre)).log()


opt = torch.optim.SGD(model.parameters(), 0.3)
for step in range(8):
    params = {name: p.detach() for name, p in model.named_parameters()}
    slopes = vmap(grad(surprise), in_dims=(None, 0, 0, 0))(params, x, low, high)
    for name, p in model.named_parameters():
        p.grad = slopes[name].mean(0)
    opt.step()
with torch.no_grad():
    guesses, truth = model(x).view(3, 8), x[:, 0].reshape(3, 8).clone()
    truth[2] = 0
    scores = [torch.corrcoef(torch.stack(pair))[0, 1].item() for pair in zip(guesses, truth)]
print(scores, np.nanmean(scores))
