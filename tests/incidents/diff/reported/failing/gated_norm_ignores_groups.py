"""Run b normalises a gated mixer's output over all channels where the reference uses two groups; it also runs in bf16."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

fallback = sys.argv[1] == "b"


class Mixer(nn.Module):
    def __init__(self, dim=32, inner=64):
        super().__init__()
        self.groups = 2
        self.inward, self.outward = nn.Linear(dim, 2 * inner), nn.Linear(inner, dim)
        self.conv = nn.Conv1d(inner, inner, 4, padding=3, groups=inner)
        self.gain = nn.Parameter(1 + 0.1 * torch.randn(inner))

    def forward(self, x):
        h, gate = self.inward(x).chunk(2, dim=-1)
        h = self.conv(h.mT)[..., :x.shape[1]].mT
        h = h.float() * F.silu(gate.float())
        if fallback:
            power = h.square().mean(dim=-1, keepdim=True)  # origin
            h = h * torch.rsqrt(power + 1e-5)  # also origin
        else:
            h = h.unflatten(-1, (self.groups, -1))  # also origin
            power = h.square().mean(dim=-1, keepdim=True)  # also origin
            h = (h * torch.rsqrt(power + 1e-5)).flatten(-2)  # also origin
        return x + self.outward(h * self.gain)


torch.manual_seed(0)
model = nn.Sequential(Mixer(), Mixer())
x = torch.randn(3, 12, 32)
with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16, enabled=fallback):
    output = model(x)
print("last outputs", [round(v, 4) for v in output[0, -1, :4].tolist()])
