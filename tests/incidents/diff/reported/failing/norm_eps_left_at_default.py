"""Run b rewrites a model's RMS norms by hand and leaves their eps at 1e-5 where the configuration says 1e-6."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

ported = sys.argv[1] == "b"
config = {"dim": 32, "eps": 1e-6}


class PlainNorm(nn.Module):
    def __init__(self, dim, eps=1e-5):  # also origin
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(dim)), eps

    def forward(self, x):
        power = x.pow(2).mean(dim=-1, keepdim=True)
        return x * torch.rsqrt(power + self.eps) * self.weight  # also origin


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        if ported:
            self.norm = PlainNorm(config["dim"])  # origin
        else:
            self.norm = nn.RMSNorm(config["dim"], eps=config["eps"])  # also origin
        self.up, self.down = nn.Linear(32, 80), nn.Linear(80, 32)

    def forward(self, x):
        h = self.norm(x)  # also origin
        return x + self.down(F.silu(self.up(h)))


torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(70, 32), Block(), Block(), Block(), nn.Linear(32, 70))
nn.init.normal_(model[0].weight, std=0.05)
with torch.no_grad():
    logits = model(torch.randint(0, 70, (4, 12)))
print("first logits", [round(v, 7) for v in logits[0, 0, :3].tolist()])
