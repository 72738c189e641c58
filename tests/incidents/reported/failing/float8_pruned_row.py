"""A pruned layer is quantised row by row to float8 and then served under inference_mode."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Fp8Linear(nn.Module):
    def __init__(self, dense):
        super().__init__()
        weight = dense.weight.detach()
        step = weight.abs().amax(1, keepdim=True) / 448
        scaled = weight / step  # origin
        self.register_buffer("codes", scaled.to(torch.float8_e4m3fn))
        self.register_buffer("step", step)
        self.bias = dense.bias

    def forward(self, x):
        return F.linear(x, self.codes.float() * self.step, self.bias)


model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 3))
with torch.no_grad():
    model[0].weight[model[0].weight.norm(dim=1).argmin()] = 0
model[0] = Fp8Linear(model[0])
with torch.inference_mode():
    print(model(torch.randn(2, 8)).softmax(-1).tolist())
